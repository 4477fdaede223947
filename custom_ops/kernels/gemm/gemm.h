// The grouped GEMM: out[row] = activation(x[token] · w[expert] + bias[expert]), for each row's
// token and expert.
#pragma once

#include "kernels/common/activation.h"
#include "kernels/formats/quantized_rows.h"

namespace paddle_moe {

// Which rows each expert owns. They need not be adjacent, and rows of no expert are left unwritten.
struct Segments {
  const int32_t* starts = nullptr;  // [E]; with these two absent, one expert owns every row
  const int32_t* counts = nullptr;  // [E]
  int experts = 1;
  int rows = 0;  // of `out`

  MOE_HOST_DEVICE int start(int expert) const { return starts ? starts[expert] : 0; }
  MOE_HOST_DEVICE int count(int expert) const { return counts ? counts[expert] : rows; }

  // Only the device knows the counts, so the host tunes by this. It includes rows of no expert.
  int mean_rows() const { return rows / experts; }
};

constexpr int kSplitStep = 64;

// K steps that follow a GEMM's own, and add x · w. Both have the dtype of the GEMM's x.
struct AdapterSteps {
  const void* x = nullptr;  // [rows,rank]
  const void* w = nullptr;  // [E,rank,N], or [E,N,rank] if the GEMM's weights are transposed
  int rank = 0;
};

// K is `shape_k`. N is `shape_n`, or twice that if the activation is gated, with the gate first.
struct GemmParams {
  Floats x;                             // [any,K]
  const int32_t* row_tokens = nullptr;  // [rows]; if absent, row r reads x[r]
  Weights w;                            // if unquantised, of x's dtype or float32
  Floats bias;                          // [E,N], optional
  Activation activation;
  MutableFloats out;  // [rows,shape_n]
  Segments segments;
  int32_t* tile_counter = nullptr;  // zero; if absent, blocks take tiles in turn
  int shape_k = 0;
  int shape_n = 0;
  void* pre_activation = nullptr;  // [rows,N] of out's dtype, optional; w is not transposed
  AdapterSteps adapter;            // only beside unquantised weights
  float scale = 1.f;               // of x · w; only a projection may have another

  // Split-K, for a dense GEMM on any back end but Hopper's: the size of a split, which is a
  // multiple of kSplitStep. "Expert" s then multiplies every row by split s of the one matrix, into
  // float32 out[s]. Only split 0 adds the bias.
  int split_k = 0;

  // For a format that quantises its input: see take_quantized().
  RowScales x_scales;
  QuantizedRows quantized_out;  // if given, the result goes here, and `out` is only scratch

  // On Hopper, a GEMM may use the SMs that the one before leaves idle at its end. That one counts
  // the rows of its finished tiles, and this one waits for one expert at a time. Quantised rows
  // must have their scales by block, because a gatherer could find stale ones in L1.
  int32_t* finished_rows = nullptr;  // [E], zero
  const int32_t* awaited_rows = nullptr;
  int64_t awaited_columns = 0;
  bool starts_early = false;  // It needs nothing from the launch before: see launch.cuh.

  // These are hints for Hopper's L2.
  bool evicts_weights = false;  // The weights leave first, even if several tiles read them.
  bool keeps_out = false;       // The output leaves last, so its reader should discard it.

  // `before` is the launch before. It shares no written memory with this one but x.
  void follow(const GemmParams& before) {
    awaited_rows = before.finished_rows;
    awaited_columns = before.columns();
  }

  // Replaces x by its quantised rows. K then includes their padding, which the weights have too.
  void take_quantized(QuantizedRows rows) {
    x = {rows.values, DType::kFloat8E4m3};
    x_scales = rows.scales;
    shape_k = quantized_width(shape_k);
  }

  // The adapter's steps as a GEMM of their own.
  MOE_HOST_DEVICE GemmParams of_adapter() const {
    GemmParams steps = *this;
    steps.x.data = adapter.x, steps.row_tokens = nullptr, steps.w.values = adapter.w;
    steps.shape_k = adapter.rank, steps.adapter = {};
    return steps;
  }

  MOE_HOST_DEVICE int halves() const { return is_gated(activation) ? 2 : 1; }
  MOE_HOST_DEVICE MatrixShape shape() const { return {shape_k, shape_n, halves()}; }
  MOE_HOST_DEVICE int64_t columns() const { return int64_t{shape_n} * halves(); }  // N
  MOE_HOST_DEVICE int matrix(int expert) const { return split_k ? 0 : expert; }
  MOE_HOST_DEVICE bool adds_bias(int expert) const { return bias.data && matrix(expert) == expert; }
  MOE_HOST_DEVICE int64_t out_row(int expert, int row) const {
    return split_k ? int64_t{expert} * segments.rows + row : row;
  }
  MOE_HOST_DEVICE int64_t out_rows() const { return out_row(segments.experts - 1, segments.rows); }
};

Status run(const GemmParams& params, const Target& target);

// A GEMM whose N is an adapter's rank, on unquantised weights and with no bias or activation.
struct ProjectionParams {
  GemmParams gemm;
};

Status run(const ProjectionParams& params, const Target& target);

}  // namespace paddle_moe
