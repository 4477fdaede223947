// Adds the bias to accumulators that lie in two boxes.
#pragma once

#include "kernels/arch/accumulators.cuh"
#include "kernels/formats/boxes.h"
#include "kernels/gemm/gemm.h"

namespace paddle_moe {

// Fragment f lies in box first_box + f % 2, as weight_box() counts. The thread's columns there are
// column + 16 · (f / 2), and 8 further on. The last kUnused accumulators of each are left alone.
template <class T, int kUnused = 0, int kFragments, int kAcc>
__device__ __forceinline__ void add_bias(const GemmParams& p, int expert, int first_box,
                                         float (&acc)[kFragments][kAcc],
                                         int column = accumulator_row()) {
  const T* bias = static_cast<const T*>(p.bias.data) + expert * p.columns();
#pragma unroll
  for (int f = 0; f < kFragments; ++f) {
    const WeightBox box = weight_box(is_gated(p.activation), first_box + f % kConsumerBoxes);
    float values[2];
    for (int i = 0; i < 2; ++i) {
      const int n = box.first_n + column + f / kConsumerBoxes * 16 + 8 * i;
      values[i] = n < p.shape_n ? float(bias[box.half * p.shape_n + n]) : 0.f;
    }
#pragma unroll
    for (int i = 0; i < kAcc - kUnused; ++i) acc[f][i] += values[i / 2 % 2];
  }
}

}  // namespace paddle_moe
