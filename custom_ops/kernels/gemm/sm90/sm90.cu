// The host's side of the kernel.
#include <algorithm>

#include "kernels/common/dtype.cuh"
#include "kernels/gemm/sm90/sm90.h"
#include "kernels/gemm/sm90/tensor_maps.cuh"

namespace paddle_moe::sm90 {

bool can_run(const GemmParams& p) {
  const DType dtype = p.x.dtype;
  return dtype != DType::kFloat32 && !p.split_depth && p.w.dtype == dtype && p.out.dtype == dtype &&
         (!p.bias.data || p.bias.dtype == dtype) &&
         rows_aligned(p.x.data, p.depth * kElementBytes) && rows_aligned(p.w.data, 0) &&
         rows_aligned(p.out.data, p.features * kElementBytes);
}

Status run(const GemmParams& gemm, const Gpu& gpu) {
  KernelParams p{};
  p.gemm = gemm;
  p.tiling = {kMaxRows, kRowStep, ceil_div(gemm.features, kWeightBoxes * kLine / gemm.halves())};
  p.depth_steps = std::max(ceil_div(gemm.depth, kLine), kMathGroups);

  const int rows = gemm.segments.rows;
  if (!weight_map(&p.weights, gemm) || !row_map(&p.out, gemm.out.data, rows, gemm.features) ||
      !(gemm.row_tokens || row_map(&p.x, gemm.x.data, rows, gemm.depth))) {
    return {"grouped GEMM: the driver refused a TMA descriptor"};
  }
  const int blocks =
      std::min<long long>(p.tiling.most_tiles(rows, gemm.segments.experts), gpu.sm_count);
  const auto launch =
      gemm.x.dtype == DType::kFloat16
          ? (gemm.trans_b ? launch_gemm<half, true> : launch_gemm<half, false>)
          : (gemm.trans_b ? launch_gemm<bfloat16, true> : launch_gemm<bfloat16, false>);
  return launch(p, blocks, gpu);
}

}  // namespace paddle_moe::sm90
