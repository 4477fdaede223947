// The GEMM kernels that each back end has, and the calls that they can run.
#pragma once

#include "kernels/common/backend.h"
#include "kernels/formats/formats.h"
#include "kernels/gemm/backward.h"

namespace paddle_moe {

namespace cpu {
Status run_gemm(const GemmParams& params, const Cpu& cpu);

}  // namespace cpu

// For any GPU from sm_75, any dtype and any alignment.
namespace portable {
Status run_gemm(const GemmParams& params, const Gpu& gpu);
Status run_quantized_gemm(const GemmParams& params, const Gpu& gpu);
Status run_weight_grad(const WeightGradParams& params, const Gpu& gpu);
}  // namespace portable

inline bool rows_aligned(Floats matrix, int width) {
  return rows_aligned(matrix.data, int64_t{width} * size_of(matrix.dtype));
}

// For the dense GEMMs of a float32 router on 16-bit tokens: its logits, and the gradients of x and
// of its weight.
namespace mixed {

inline bool can_run(const GemmParams& p) {
  const bool is_plain = !p.segments.counts && !p.row_tokens && !p.pre_activation &&
                        p.activation.is_identity() && !p.w.is_quantized();
  const bool is_mixed = p.w.transposed ? size_of(p.x.dtype) == 2
                                       : p.x.dtype == DType::kFloat32 && size_of(p.out.dtype) == 2;
  return is_plain && is_mixed && p.w.dtype == DType::kFloat32 && rows_aligned(p.x, p.shape_k) &&
         rows_aligned({p.w.values, p.w.dtype}, p.w.transposed ? p.shape_k : p.shape_n);
}

inline bool can_run(const WeightGradParams& p) {
  return !p.order && !p.row_tokens && !p.adds && p.sorted_first &&
         p.sorted.dtype == DType::kFloat32 && size_of(p.gathered.dtype) == 2 &&
         rows_aligned(p.sorted, p.sorted_width) && rows_aligned(p.gathered, p.gathered_width);
}

Status run_gemm(const GemmParams& params, const Gpu& gpu);
Status run_weight_grad(const WeightGradParams& params, const Gpu& gpu);

}  // namespace mixed

// Whether the dtypes and the alignment of a GEMM's inputs suit the tuned back ends.
inline bool has_tuned_inputs(const GemmParams& p, DType dtype) {
  const bool has_quantized_x = quantizes_input(p.w.format);
  return size_of(dtype) == 2 && (has_quantized_x || p.x.dtype == dtype) &&
         (p.w.is_quantized() || p.w.dtype == dtype) && rows_aligned(p.x, p.shape_k) &&
         rows_aligned(p.w.values, 0) && (has_quantized_x || rows_aligned(p.w.scales, 0));
}

// Both tuned back ends take float16 and bfloat16 whose rows start on 16-byte boundaries.
inline bool suits_tuned(const GemmParams& p) {
  const bool suits_adapter =
      rows_aligned({p.adapter.x, p.x.dtype}, p.adapter.rank) && rows_aligned(p.adapter.w, 0);
  return has_tuned_inputs(p, p.out.dtype) && suits_adapter && !p.split_k &&
         (!p.bias.data || p.bias.dtype == p.out.dtype) &&
         rows_aligned({p.out.data, p.out.dtype}, p.shape_n);
}

inline bool suits_tuned(const IntermediateGradParams& p) {
  return suits_tuned(p.gemm) && rows_aligned(p.through.z.data, 0);
}

inline bool suits_tuned(const WeightGradParams& p) {
  return p.sorted.dtype != DType::kFloat32 && p.segments.rows > 0 &&
         p.matrix_size() * p.segments.experts < int64_t{1} << 36 &&  // Tiles count in 32 bits.
         rows_aligned(p.sorted, p.sorted_width) && rows_aligned(p.gathered, p.gathered_width) &&
         rows_aligned(p.out.data, 0);
}

// For an adapter's own GEMMs, which would fill only a sixteenth of a tuned back end's tile.
namespace low_rank {

inline bool runs_on(const Gpu& gpu) {
  return tuned_backend(gpu) != Backend::kPortable && gpu.compiled_for >= 80;
}

Status run_projection(const GemmParams& params, const Gpu& gpu);
Status run_adapter_grad(const AdapterGradParams& params, const Gpu& gpu);

}  // namespace low_rank

namespace sm90 {

// instances/sm90 compiles this for each format. It is hidden, so that a missing one fails to link.
template <class Format>
[[gnu::visibility("hidden")]] Status run_gemm(const GemmParams& params, const Gpu& gpu);

Status run_training_gemm(const GemmParams& params, const Gpu& gpu);
Status run_intermediate_grad(const IntermediateGradParams& params, const Gpu& gpu);
Status run_weight_grad(const WeightGradParams& params, const Gpu& gpu);

}  // namespace sm90

namespace sm80 {

// It also takes the router's GEMM, which may have any number of experts, float32 logits or a
// float32 bias, and split-K.
inline bool can_run(const GemmParams& p) {
  const bool is_like_router =
      p.w.transposed && !p.w.is_quantized() && !p.segments.counts && p.activation.is_identity();
  const bool suits_bias =
      !p.bias.data || p.bias.dtype == p.x.dtype || p.bias.dtype == DType::kFloat32;
  return suits_tuned(p) || (is_like_router && suits_bias && has_tuned_inputs(p, p.x.dtype) &&
                            rows_aligned(p.out.data, 0));
}

template <class Format>
[[gnu::visibility("hidden")]] Status run_gemm(const GemmParams& params, const Gpu& gpu);

Status run_intermediate_grad(const IntermediateGradParams& params, const Gpu& gpu);
Status run_weight_grad(const WeightGradParams& params, const Gpu& gpu);

}  // namespace sm80
}  // namespace paddle_moe
