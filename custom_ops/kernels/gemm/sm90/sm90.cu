// The host's side of the kernels.
#include <algorithm>

#include "kernels/common/dtype.cuh"
#include "kernels/gemm/sm90/sm90.h"
#include "kernels/gemm/sm90/tensor_maps.cuh"

namespace paddle_moe::sm90 {
namespace {

Status describe_gemm(KernelParams* p, const GemmParams& gemm) {
  p->gemm = gemm;
  p->gathered = gemm.row_tokens != nullptr;
  const int most = most_rows(gemm.format);
  p->tiling = {most, gemm.format == Format::kFp8 ? most : kRowStep,
               ceil_div(gemm.shape_n, kWeightBoxes * kLine / gemm.halves())};
  p->awaited_tiles = ceil_div(gemm.awaited_columns, kWeightBoxes * kLine);
  p->k_steps = std::max(ceil_div(gemm.shape_k, line_k(gemm.format)), kConsumers);
  const int rows = gemm.segments.rows;
  const uint64_t shape_k = described_k(gemm);
  return first_failure(
      {weight_map(&p->weights, gemm),
       row_map(&p->out, gemm.out.data, rows, gemm.shape_n, gemm.shape_n),
       p->gathered ? Status{} : row_map(&p->x, gemm.x.data, rows, shape_k, shape_k)});
}

Status describe_halves(CUtensorMap (&maps)[2], const void* z, const TrainingParams& p) {
  const uint64_t shape_n = p.gemm.shape_n, halves = is_gated(p.activation) ? 2 : 1;
  for (uint64_t half = 0; half < halves; ++half) {
    const char* data = static_cast<const char*>(z) + half * shape_n * kElementBytes;
    const Status status =
        row_map(&maps[half], data, p.gemm.segments.rows, shape_n, halves * shape_n);
    if (!status.ok()) return status;
  }
  return {};
}

int blocks_for(const KernelParams& p, const Gpu& gpu) {
  const Segments& segments = p.gemm.segments;
  return std::min<long long>(p.tiling.most_tiles(segments.rows, segments.experts), gpu.sm_count);
}

template <bool kBackward>
Status launch_training(const TrainingParams& p, const Gpu& gpu) {
  const auto launch = p.gemm.x.dtype == DType::kFloat16 ? launch_training_gemm<half, kBackward>
                                                        : launch_training_gemm<bfloat16, kBackward>;
  return launch(p, blocks_for(p, gpu), gpu);
}

template <class T>
auto launcher(const GemmParams& gemm) {
  if (gemm.format == Format::kFp8) return launch_gemm<T, false, Format::kFp8>;
  if (gemm.format == Format::kInt8) return launch_gemm<T, false, Format::kInt8>;
  if (gemm.format == Format::kInt4) return launch_gemm<T, false, Format::kInt4>;
  return gemm.trans_b ? launch_gemm<T, true> : launch_gemm<T, false>;
}

Status run_and_keep(const GemmParams& gemm, const Gpu& gpu) {
  TrainingParams p{};
  p.activation = gemm.activation;
  const Status status =
      first_failure({describe_gemm(&p, gemm), describe_halves(p.z_out, gemm.pre_activation, p)});
  return status.ok() ? launch_training<false>(p, gpu) : status;
}

}  // namespace

bool can_run(const GemmParams& p) {
  const DType dtype = p.out.dtype;
  const bool fp8 = p.format == Format::kFp8, quantized = p.format != Format::kUnquantized;
  return size_of(dtype) == kElementBytes && !p.split_k && (fp8 || p.x.dtype == dtype) &&
         (quantized || p.w.dtype == dtype) && (!p.bias.data || p.bias.dtype == dtype) &&
         rows_aligned(p.x.data, int64_t{p.shape_k} * size_of(p.x.dtype)) &&
         rows_aligned(p.w.data, 0) && (fp8 || rows_aligned(p.w_scales, 0)) &&
         rows_aligned(p.out.data, p.shape_n * kElementBytes);
}

bool can_run(const IntermediateGradParams& p) {
  return can_run(p.gemm) && rows_aligned(p.through.z.data, 0);
}

bool can_run(const WeightGradParams& p) {
  return p.sorted.dtype != DType::kFloat32 && p.segments.rows > 0 &&
         p.matrix_size() * p.segments.experts < int64_t{1} << 36 &&  // tiles count in 32 bits
         rows_aligned(p.sorted.data, p.sorted_width * kElementBytes) &&
         rows_aligned(p.gathered.data, p.gathered_width * kElementBytes);
}

Status run(const GemmParams& gemm, const Gpu& gpu) {
  if (gemm.pre_activation) return run_and_keep(gemm, gpu);
  KernelParams p{};
  if (const Status status = describe_gemm(&p, gemm); !status.ok()) return status;
  const auto launch =
      gemm.out.dtype == DType::kFloat16 ? launcher<half>(gemm) : launcher<bfloat16>(gemm);
  return launch(p, blocks_for(p, gpu), gpu);
}

Status run(const IntermediateGradParams& grad, const Gpu& gpu) {
  TrainingParams p{};
  p.activation = grad.through.activation;
  p.row_weights = grad.through.row_weights;
  p.dots = grad.through.dots;
  const Status status =
      first_failure({describe_gemm(&p, grad.gemm), describe_halves(p.z_in, grad.through.z.data, p),
                     describe_halves(p.z_out, grad.through.dz, p)});
  return status.ok() ? launch_training<true>(p, gpu) : status;
}

Status run(const WeightGradParams& grad, const Gpu& gpu) {
  WeightGradKernelParams p{};
  p.grad = grad;
  p.tiling = {kMaxRows, kLine, ceil_div(grad.sorted_width, kWeightBoxes * kLine)};
  p.expert_tiles = p.tiling.tiles(grad.gathered_width);
  const uint64_t experts = grad.segments.experts, size = grad.matrix_size();
  const uint64_t width = grad.sorted_first ? grad.gathered_width : grad.sorted_width;
  const auto describe = [&](CUtensorMap* map, Floats operand, int columns) {
    return row_map(map, operand.data, grad.segments.rows, columns, columns, kLine);
  };
  const Status status = first_failure(
      {describe(&p.sorted, grad.sorted, grad.sorted_width),
       grad.row_tokens ? Status{} : describe(&p.gathered, grad.gathered, grad.gathered_width),
       encode(&p.out, grad.out.data,
              {{width, 1, kLine}, {size / width, width, kLine}, {experts, size, 1}})});
  if (!status.ok()) return status;
  const auto launch = grad.sorted.dtype == DType::kFloat16 ? launch_weight_grad<half>
                                                           : launch_weight_grad<bfloat16>;
  return launch(p, std::min<int64_t>(experts * p.expert_tiles, gpu.sm_count), gpu);
}

}  // namespace paddle_moe::sm90
