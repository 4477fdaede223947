// The gradients of one grouped product z = x · w + bias, given dz.
#pragma once

#include "kernels/gemm/backward.h"
#include "kernels/gradients/bias_grad.h"
#include "ops/support/device.h"

namespace paddle_moe {

// A matrix [any,width], whose row for a plan's row r is row_tokens[r], or r.
struct RowsOf {
  const Tensor& matrix;
  const int32_t* row_tokens = nullptr;

  int width() const { return matrix.shape().back(); }
};

// Returns a tensor like w, whose matrices are [sorted,gathered] if `sorted_first`, or the reverse.
inline Tensor weight_gradient(const Device& device, const Tensor& w, const Tensor& sorted,
                              RowsOf gathered, const Segments& segments, bool sorted_first) {
  Tensor dw = device.empty(w.shape(), w.dtype());
  WeightGradParams params{floats(sorted),
                          RowsOf{sorted}.width(),
                          floats(gathered.matrix),
                          gathered.width(),
                          gathered.row_tokens,
                          segments,
                          writable(dw),
                          sorted_first};
  const auto scratch = device.provide_scratch(&params);
  device.launch(params);
  return dw;
}

inline Tensor bias_gradient(const Device& device, const Tensor& bias, RowsOf dz,
                            const Segments& segments, const float* row_weights = nullptr) {
  Tensor dbias = device.empty(bias.shape(), bias.dtype());
  device.launch(BiasGradParams{floats(dz.matrix), dz.row_tokens, row_weights, segments,
                               writable(dbias), dz.width()});
  return dbias;
}

// Writes dz · wᵀ to dx. `trans_b` is the forward's.
inline void input_gradient(const Device& device, Tensor& dx, const Tensor& dz, const Tensor& w,
                           bool trans_b, const Segments& segments, int32_t* tile_counter) {
  if (segments.rows == 0) return;
  device.launch(GemmParams{floats(dz),
                           nullptr,
                           floats(w),
                           !trans_b,
                           {},
                           Activation::kNone,
                           writable(dx),
                           segments,
                           tile_counter,
                           RowsOf{dz}.width(),
                           RowsOf{dx}.width()});
}

}  // namespace paddle_moe
