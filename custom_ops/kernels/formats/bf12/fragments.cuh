// Dequantising bf12 in registers.
#pragma once

#include "kernels/formats/bf12/format.h"
#include "kernels/formats/fragments.cuh"

namespace paddle_moe {

template <>
struct Fragments<bfloat16, Bf12> : BoxWords<Bf12> {
  static constexpr bool kHasOneScale = true;

  __device__ __forceinline__ static float step_scale(const FragmentSource& source, int box, int i) {
    return source.column_scale(box, i);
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

}  // namespace paddle_moe
