// bf12 on Hopper.
#pragma once

#include "kernels/formats/bf12/format.h"
#include "kernels/formats/dequantizing_sm90.cuh"

namespace paddle_moe::sm90 {

struct Bf12Fragments : BoxWords<Bf12> {
  static constexpr bool kHasOneScale = true;

  __device__ __forceinline__ static float step_scale(const Step& step, int box, int i) {
    return column_scale(step, box, i);
  }

  // The multiplication is exact, also for the subnormal codes.
  __device__ __forceinline__ uint32_t pair(int i) const {
    uint32_t codes = 0;
#pragma unroll
    for (int plane = 0; plane < Bf12::kPlanes; ++plane)
      codes |= Bf12::align(words[4 * plane + i / 4], i % 4, plane);
    return Pairs<bfloat16>::times(codes, Pairs<bfloat16>::twice(0x1p112f));
  }
};

template <>
struct HopperFormat<bfloat16, Bf12> : DequantizingFormat<bfloat16, Bf12, Bf12Fragments> {};

}  // namespace paddle_moe::sm90
