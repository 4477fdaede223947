#include <algorithm>

#include "kernels/common/backend.h"
#include "kernels/routing/sm90/score.h"
#include "kernels/rows/combine.h"

namespace paddle_moe {
namespace {

bool uses_hopper(const ScoreParams& p, const Gpu& gpu) {
  return allows_hopper(gpu) && sm90::can_run(p);
}

// The product for any card, in as many splits as fill the GPU. More than one write to the scratch.
GemmParams split_gemm(const ScoreParams& p, const Gpu& gpu) {
  constexpr int kMostSplits = 16, kLeastDepth = 256, kBlocksPerSm = 2;
  const int64_t tiles = int64_t{ceil_div(p.experts, 128)} * ceil_div(p.tokens, 64);
  const int splits =
      std::min<int64_t>({kBlocksPerSm * gpu.sm_count / tiles, p.hidden / kLeastDepth, kMostSplits});
  GemmParams gemm = p.as_gemm();
  if (splits < 2) return gemm;
  gemm.out = {p.scratch, DType::kFloat32};
  gemm.split_k = kSplitStep * ceil_div(p.hidden, kSplitStep * splits);
  gemm.segments.experts = ceil_div(p.hidden, gemm.split_k);
  return gemm;
}

}  // namespace

size_t scratch_bytes(const ScoreParams& p, const Gpu& gpu) {
  if (uses_hopper(p, gpu)) return 0;
  const GemmParams gemm = split_gemm(p, gpu);
  return gemm.split_k ? sizeof(float) * gemm.segments.experts * p.tokens * p.experts : 0;
}

Status run(const ScoreParams& p, const Gpu& gpu) {
  if constexpr (kBuiltForHopper) {
    if (uses_hopper(p, gpu)) {
      const bool few = p.tokens <= sm90::kFewTokens;
      return few ? sm90::score_few_tokens(p, gpu) : sm90::score_many_tokens(p, gpu);
    }
  }
  const GemmParams gemm = split_gemm(p, gpu);
  const Status status = run(gemm, gpu);
  if (!status.ok() || !gemm.split_k) return status;
  CombineParams sum{{p.scratch, DType::kFloat32}, {{}, p.tokens, gemm.segments.experts}};
  sum.map.choice_major = true;
  sum.out = p.logits;
  sum.width = p.experts;
  return run(sum, gpu);
}

}  // namespace paddle_moe
