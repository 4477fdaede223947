// The two GEMMs that only the backward needs.
#pragma once

#include "kernels/gemm/activation_grad.h"
#include "kernels/gemm/gemm.h"

namespace paddle_moe {

// g = dy[token of row] · w_outᵀ, and with it the activation's gradient. In the tuned kernels g
// never leaves the SM; elsewhere it passes through `gemm.out`.
struct IntermediateGradParams {
  GemmParams gemm;               // with transposed weights, and no bias or activation
  ActivationGradParams through;  // whose g is gemm.out, as is y if it is wanted
};

Status run(const IntermediateGradParams& params, const Target& target);

// An expert and its rows.
struct alignas(16) Segment {
  int expert, start, count;
};

// The experts, longest first, which is how a GPU takes them in a weight's gradient.
struct OrderParams {
  Segments segments;
  Segment* order;         // [E]
  int32_t* tile_counter;  // becomes zero
};

inline Status run(const OrderParams&, const Cpu&) { return {}; }
Status run(const OrderParams& params, const Gpu& gpu);

// A weight's gradient: out[e] = Σ sorted[row] ⊗ gathered[token of row], over the expert's rows in a
// fixed order. An expert with none gets zeros.
struct WeightGradParams {
  Floats sorted;  // [rows,sorted_width]; of gathered's dtype, or float32
  int sorted_width = 0;
  Floats gathered;  // [any,gathered_width]
  int gathered_width = 0;
  const int32_t* row_tokens = nullptr;  // [rows]; if absent, row r reads gathered[r]
  Segments segments;
  MutableFloats out;          // [E,gathered_width,sorted_width], of sorted's dtype or float32
  bool sorted_first = false;  // out is [E,sorted_width,gathered_width] instead
  void* scratch = nullptr;    // scratch_bytes()

  // A dense GEMM has neither of the first two: its "expert" s is the s-th run of `split_rows`
  // rows, which run() sets.
  const Segment* order = nullptr;
  int32_t* tile_counter = nullptr;  // zero
  bool starts_early = false;        // only with an order: see launch.cuh
  int split_rows = 0;

  bool adds = false;  // to what a float32 `out` holds

  MOE_HOST_DEVICE int64_t matrix_size() const { return int64_t{sorted_width} * gathered_width; }

  MOE_HOST_DEVICE Segment segment(int index) const {
    if (order) return order[index];
    return {index, index * split_rows, lesser(split_rows, segments.rows - index * split_rows)};
  }
};

inline size_t scratch_bytes(const WeightGradParams&, const Cpu&) { return 0; }
size_t scratch_bytes(const WeightGradParams& params, const Gpu& gpu);

Status run(const WeightGradParams& params, const Cpu& cpu);
Status run(const WeightGradParams& params, const Gpu& gpu);

// The gradient of one of an adapter's matrices, whose sorted operand is a projection.
struct AdapterGradParams {
  WeightGradParams grad;  // with an order
  GemmParams projection;  // optional, of the gathered operand; see ProjectionParams
};

Status run(const AdapterGradParams& params, const Target& target);

}  // namespace paddle_moe
