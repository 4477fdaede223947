#include <algorithm>

#include "kernels/gemm/backend.h"
#include "kernels/gemm/sm90/sm90.h"
#include "kernels/routing/score.h"
#include "kernels/rows/combine.h"

namespace paddle_moe {
namespace {

int knob(const char* name, int fallback) { return getenv(name) ? atoi(getenv(name)) : fallback; }

bool uses_cluster(const ScoreParams& p, const Gpu& gpu) {
  if constexpr (kBuiltForHopper) return allows_hopper(gpu) && sm90::can_run_skinny(p);
  return false;
}

// The product with as many splits as fill the GPU. More than one write to the scratch memory.
GemmParams split_gemm(const ScoreParams& p, const Gpu& gpu) {
  constexpr int kMostSplits = 16, kLeastDepth = 256;
  GemmParams split = p.as_gemm();
  split.out = {p.scratch, DType::kFloat32};
  const bool hopper = uses_hopper(split, gpu);
  const int most_splits = std::clamp(p.hidden / kLeastDepth, 1, kMostSplits);
  const int64_t feature_tiles = ceil_div(p.experts, hopper ? 256 : 128);
  const int blocks = hopper ? gpu.sm_count : 2 * gpu.sm_count;
  // Wide tiles reread the weights less often, but need more splits.
  int rows = 64;
  while (hopper && rows < 192 &&
         feature_tiles * ceil_div(p.tokens, rows) * std::min(most_splits, 8) > blocks)
    rows += 16;
  rows = knob("X_ROWS", rows);
  const int splits = std::clamp<int64_t>(blocks / (feature_tiles * ceil_div(p.tokens, rows)), 1,
                                         knob("X_SPLITS", most_splits));
  if (splits == 1) return p.as_gemm();
  split.tile_rows = rows;
  split.split_depth = kSplitStep * ceil_div(p.hidden, kSplitStep * splits);
  split.segments.experts = ceil_div(p.hidden, split.split_depth);
  return split;
}

}  // namespace

size_t scratch_bytes(const ScoreParams& p, const Gpu& gpu) {
  if (uses_cluster(p, gpu)) return 0;
  const GemmParams gemm = split_gemm(p, gpu);
  return gemm.split_depth ? sizeof(float) * gemm.segments.experts * p.tokens * p.experts : 0;
}

Status run(const ScoreParams& p, const Gpu& gpu) {
  if (Status status = check_backend_setting(); !status.ok()) return status;
  if constexpr (kBuiltForHopper) {
    if (uses_cluster(p, gpu)) return sm90::run_skinny(p, gpu);
  }
  const GemmParams gemm = split_gemm(p, gpu);
  const Status status = run(gemm, gpu);
  if (!status.ok() || !gemm.split_depth) return status;
  CombineParams sum;
  sum.rows = {p.scratch, DType::kFloat32};
  sum.map.tokens = p.tokens;
  sum.map.choices = gemm.segments.experts;
  sum.map.choice_major = true;
  sum.out = p.logits;
  sum.width = p.experts;
  return run(sum, gpu);
}

}  // namespace paddle_moe
