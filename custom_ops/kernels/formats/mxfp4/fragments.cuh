// Dequantising MXFP4 in registers. A weight times its scale is exact in T, so the scales multiply
// the weights.
#pragma once

#include "kernels/formats/fragments.cuh"
#include "kernels/formats/mxfp4/format.h"

namespace paddle_moe {

// In bfloat16, one multiplication both applies the scale and makes up for the 2^126 that an aligned
// code lacks. That factor would overflow for a scale above 2. So the weights are made 2^32 too
// small, and scales up to 2^33 fit. A larger one makes the result infinite or NaN.
template <class T>
struct Fragments<T, Mxfp4> : BoxWords<Mxfp4> {
  static constexpr bool kHasOneScale = true, kIsHalf = Pairs<T>::kIsHalf;

  uint32_t factors[2];  // of each 32 inputs, for the thread's two columns

  __device__ __forceinline__ static float step_scale(const FragmentSource&, int, int) {
    return kIsHalf ? 1.f : 0x1p32f;
  }

  __device__ __forceinline__ void read(const FragmentSource& source, int line, int box) {
    BoxWords::read(source, line, box);
    const uint32_t scales = (&at_shared<uint32_t>(
        source.scales))[(line * Mxfp4::Order::kTileBoxes + box) * 32 + source.thread / 4];
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      // A scale's byte is a bfloat16's exponent.
      const uint32_t two = (group ? scales >> 1 : scales << 7) & 0x7f807f80;
      const float2 wide = unpack<bfloat16>(two);
      factors[group] =
          kIsHalf ? pack<T>(wide.x, wide.y) : Pairs<T>::times(two, Pairs<T>::twice(0x1p94f));
    }
  }

  __device__ __forceinline__ uint32_t pair(int i) const {
    uint32_t codes = Mxfp4::align(words[i / 4], i % 4) & 0x81c081c0;
    // float16's magnitude lies three bits higher, and is then only 2^14 too small.
    if (kIsHalf) codes = Pairs<T>::times(codes * 9 & 0x8e008e00, Pairs<T>::twice(0x1p14f));
    return Pairs<T>::times(codes, Pairs<T>::twice_half(factors[i / 8], i % 2));
  }
};

}  // namespace paddle_moe
