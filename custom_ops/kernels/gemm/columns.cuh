// Applies what each column has, a scale or a bias, to accumulators that lie in two boxes.
#pragma once

#include "kernels/arch/accumulators.cuh"
#include "kernels/formats/boxes.h"
#include "kernels/gemm/gemm.h"

namespace paddle_moe {

struct ColumnScales {
  const void* data;

  __device__ const float* values() const { return static_cast<const float*>(data); }
  __device__ static void apply(float& acc, float scale) { acc *= scale; }
};

template <class T>
struct ColumnBias {
  const void* data;

  __device__ const T* values() const { return static_cast<const T*>(data); }
  __device__ static void apply(float& acc, float bias) { acc += bias; }
};

// Fragment f lies in box first_box + f % 2, as weight_box() counts. The thread's columns there are
// column + 16 · (f / 2), and 8 further on. The last kUnused accumulators of each are left alone.
template <int kUnused, class Columns, int kFragments, int kAcc>
__device__ __forceinline__ void for_each_column(const GemmParams& p, int expert, int first_box,
                                                float (&acc)[kFragments][kAcc], int column,
                                                Columns columns) {
  const auto* of_expert = columns.values() + expert * p.columns();
#pragma unroll
  for (int f = 0; f < kFragments; ++f) {
    const WeightBox box = weight_box(is_gated(p.activation), first_box + f % kConsumerBoxes);
    float values[2];
    for (int i = 0; i < 2; ++i) {
      const int n = box.first_n + column + f / kConsumerBoxes * 16 + 8 * i;
      values[i] = n < p.shape_n ? float(of_expert[box.half * p.shape_n + n]) : 0.f;
    }
#pragma unroll
    for (int i = 0; i < kAcc - kUnused; ++i) columns.apply(acc[f][i], values[i / 2 % 2]);
  }
}

template <class T, int kUnused = 0, class Accumulators>
__device__ __forceinline__ void add_bias(const GemmParams& p, int expert, int first_box,
                                         Accumulators& acc, int column = accumulator_row()) {
  for_each_column<kUnused>(p, expert, first_box, acc, column, ColumnBias<T>{p.bias.data});
}

// It comes before the bias, and for each split of K.
template <class Format, class Accumulators>
__device__ __forceinline__ void scale_columns(const GemmParams& p, int expert, int first_box,
                                              Accumulators& acc) {
  if (Format::kQuantizesInput && p.w.variant.has_column_scales)
    for_each_column<0>(p, expert, first_box, acc, accumulator_row(), ColumnScales{p.w.scales});
}

}  // namespace paddle_moe
