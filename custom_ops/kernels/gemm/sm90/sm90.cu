// Host side: tile rules and the launch.
#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "kernels/common/dtype.cuh"
#include "kernels/gemm/sm90/sm90.h"
#include "kernels/gemm/sm90/tensor_maps.cuh"

namespace paddle_moe::sm90 {
namespace {

Tiling choose_tiling(const GemmParams& p, const Gpu& gpu) {
  const int feature_tiles = ceil_div(p.features, kWeightBoxes * kLine / p.halves());
  const int mean_rows = p.segments.rows / p.segments.experts;
  return {kMaxRows, kRowStep, mean_rows > kMaxRows ? 2 : 1, feature_tiles};
}

// PADDLE_MOE_TILES=ROWS,CLUSTER replaces the rules, for tuning and for tests.
Status override_tiling(Tiling* tiling) {
  const char* setting = std::getenv("PADDLE_MOE_TILES");
  if (!setting || !*setting) return {};
  const bool parsed = std::sscanf(setting, "%d,%d", &tiling->max_rows, &tiling->cluster) == 2;
  if (parsed && tiling->max_rows > 0 && tiling->max_rows <= kMaxRows &&
      tiling->max_rows % kRowStep == 0 && (tiling->cluster == 1 || tiling->cluster == 2)) {
    return {};
  }
  return {"PADDLE_MOE_TILES must be ROWS,CLUSTER: a multiple of " + std::to_string(kRowStep) +
          " up to " + std::to_string(kMaxRows) + ", then 1 or 2; got " + setting};
}

}  // namespace

bool can_run(const GemmParams& p) {
  const DType dtype = p.x.dtype;
  return dtype != DType::kFloat32 && p.w.dtype == dtype && p.out.dtype == dtype &&
         (!p.bias.data || p.bias.dtype == dtype) && rows_aligned(p.x.data, p.depth * kElementBytes) &&
         rows_aligned(p.w.data, 0) && rows_aligned(p.out.data, p.features * kElementBytes);
}

static int knob(const char* n, int d) { const char* s = getenv(n); return s ? atoi(s) : d; }

Status run(const GemmParams& gemm, const Gpu& gpu) {
  KernelParams p{};
  p.gemm = gemm;
  p.tiling = choose_tiling(gemm, gpu);
  p.depth_steps = std::max(ceil_div(gemm.depth, kLine), kMathGroups);
  const uint64_t hints[] = {0x1000000000000000, 0x12F0000000000000, 0x14F0000000000000};
  p.weight_hint = hints[knob("X_WH", 0)], p.x_hint = hints[knob("X_XH", 0)];
  p.stagger = knob("X_STAG", 0);
  if (Status status = override_tiling(&p.tiling); !status.ok()) return status;

  const int rows = gemm.segments.rows;
  if (!weight_map(&p.weights, gemm) || !row_map(&p.out, gemm.out.data, rows, gemm.features) ||
      !(gemm.row_tokens || row_map(&p.x, gemm.x.data, rows, gemm.depth))) {
    return {"grouped GEMM: the driver refused a TMA descriptor"};
  }
  const int clusters = std::min<long long>(p.tiling.most_jobs(rows, gemm.segments.experts),
                                           gpu.sm_count / p.tiling.cluster);
  const auto launch = gemm.x.dtype == DType::kFloat16
                          ? (gemm.trans_b ? launch_gemm<half, true> : launch_gemm<half, false>)
                          : (gemm.trans_b ? launch_gemm<bfloat16, true> : launch_gemm<bfloat16, false>);
  return launch(p, clusters * p.tiling.cluster, gpu);
}

}  // namespace paddle_moe::sm90
