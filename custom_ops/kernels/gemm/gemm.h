// The grouped GEMM: out[row] = activation(x[token] · w[expert] + bias[expert]), for each row's
// token and expert.
#pragma once

#include "kernels/common/activation.h"
#include "kernels/common/dtype.h"
#include "kernels/common/target.h"
#include "kernels/formats/fp8/rows.h"

namespace paddle_moe {

// Which rows each expert owns. They need not be adjacent; rows of no expert are left unwritten.
struct Segments {
  const int32_t* starts = nullptr;  // [E]; with these two absent, one expert owns every row
  const int32_t* counts = nullptr;  // [E]
  int experts = 1;
  int rows = 0;  // of `out`

  MOE_HOST_DEVICE int start(int expert) const { return starts ? starts[expert] : 0; }
  MOE_HOST_DEVICE int count(int expert) const { return counts ? counts[expert] : rows; }
};

constexpr int kSplitStep = 64;

// N is `features`, or twice that if the activation is gated, with the gate half first.
struct GemmParams {
  Floats x;                             // [any,depth]
  const int32_t* row_tokens = nullptr;  // [rows]; if absent, row r reads x[r]
  Floats w;                             // [E,depth,N], or [E,N,depth]; x's dtype or float32
  bool trans_b = false;
  Floats bias;  // [E,N], optional
  Activation activation = Activation::kNone;
  MutableFloats out;  // [rows,features]
  Segments segments;
  int32_t* tile_counter = nullptr;  // zero; if absent, blocks take tiles in turn
  int shape_k = 0;
  int shape_n = 0;
  void* pre_activation = nullptr;  // [rows,N] of out's dtype, optional; not with trans_b

  // Except in the Hopper kernel, a dense product may be split along its depth, at multiples of
  // kSplitStep. "Expert" s then multiplies every row by slice s of the one matrix, into float32
  // out[s]; 0 adds the bias.
  int split_k = 0;

  // Quantised weights lie in kernel_order(); w's dtype and trans_b then mean nothing. In FP8, x is
  // e4m3 too, and `depth` is the length of the rows of both.
  Format format = Format::kUnquantized;
  const float* w_scales = nullptr;
  const float* x_scales = nullptr;  // [any,⌈depth/128⌉], in FP8
  Fp8Rows quantized_out;            // if given, the result goes here, and `out` is only scratch

  // On Hopper, a GEMM may take up the SMs that the one before leaves idle at its end. That one
  // counts the rows of its finished tiles, and this one waits for an expert at a time. Not in FP8.
  int32_t* finished_rows = nullptr;  // [E], zero
  const int32_t* awaited_rows = nullptr;
  int64_t awaited_columns = 0;

  // `before` is the launch before, and shares no written memory with this but x.
  void follow(const GemmParams& before) {
    awaited_rows = before.finished_rows;
    awaited_columns = before.columns();
  }

  // For FP8: replaces x by its quantised rows.
  void take_fp8(Fp8Rows rows) {
    x = {rows.values, DType::kFloat8E4m3};
    x_scales = rows.scales;
    shape_k = fp8_width(shape_k);
  }

  MOE_HOST_DEVICE KernelOrder kernel_order() const { return {format, shape_k, shape_n, halves()}; }
  MOE_HOST_DEVICE int halves() const { return is_gated(activation) ? 2 : 1; }
  MOE_HOST_DEVICE int64_t columns() const { return int64_t{shape_n} * halves(); }  // N
  MOE_HOST_DEVICE int matrix(int expert) const { return split_k ? 0 : expert; }
  MOE_HOST_DEVICE bool adds_bias(int expert) const { return bias.data && matrix(expert) == expert; }
  MOE_HOST_DEVICE int64_t out_row(int expert, int row) const {
    return split_k ? int64_t{expert} * segments.rows + row : row;
  }
  MOE_HOST_DEVICE int64_t out_rows() const { return out_row(segments.experts - 1, segments.rows); }
};

Status run(const GemmParams& params, const Cpu& cpu);
Status run(const GemmParams& params, const Gpu& gpu);

}  // namespace paddle_moe
