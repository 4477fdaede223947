// Adds the bias to accumulators that lie in two boxes.
#pragma once

#include "kernels/arch/accumulators.cuh"
#include "kernels/formats/boxes.h"
#include "kernels/gemm/gemm.h"

namespace paddle_moe {

// `first_box` is counted as weight_box() counts.
template <class T, int kAcc>
__device__ __forceinline__ void add_bias(const GemmParams& p, int expert, int first_box,
                                         float (&acc)[kConsumerBoxes][kAcc]) {
  const T* bias = static_cast<const T*>(p.bias.data) + expert * p.columns();
#pragma unroll
  for (int index = 0; index < kConsumerBoxes; ++index) {
    const WeightBox box = weight_box(is_gated(p.activation), first_box + index);
    float values[2];
    for (int i = 0; i < 2; ++i) {
      const int n = box.first_n + accumulator_row() + 8 * i;
      values[i] = n < p.shape_n ? float(bias[box.half * p.shape_n + n]) : 0.f;
    }
#pragma unroll
    for (int i = 0; i < kAcc; ++i) acc[index][i] += values[i / 2 % 2];
  }
}

}  // namespace paddle_moe
