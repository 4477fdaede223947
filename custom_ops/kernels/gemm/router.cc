// The router's GEMM: the choice of back end, and split-K on top of the grouped GEMM.
#include <algorithm>

#include "kernels/common/backend.h"
#include "kernels/gemm/gemm.h"
#include "kernels/routing/sm90/score.h"
#include "kernels/rows/combine.h"

namespace paddle_moe {
namespace {

bool uses_hopper(const ScoreParams& p, const Gpu& gpu) {
  return pick_backend(gpu, {sm90::can_run(p)}) == Backend::kSm90;
}

GemmParams as_gemm(const ScoreParams& p) {
  const Segments all_tokens{nullptr, nullptr, 1, p.tokens};
  return {p.x,      nullptr,  unquantized(p.w, true), p.bias, {}, p.logits, all_tokens, nullptr,
          p.hidden, p.experts};
}

// Takes as many splits as fill the GPU, and treats each as an expert. If there are several, they
// write to the scratch, and the combine sums them.
GemmParams split_gemm(const ScoreParams& p, const Gpu& gpu) {
  constexpr int kMostSplits = 16, kLeastK = 256, kBlocksPerSm = 2;
  const int64_t tiles = int64_t{ceil_div(p.experts, 128)} * ceil_div(p.tokens, 64);
  const int splits = gpu.is_batch_invariant
                         ? invariant_splits(p)
                         : std::min<int64_t>({kBlocksPerSm * gpu.sm_count / tiles,
                                              p.hidden / kLeastK, kMostSplits});
  GemmParams gemm = as_gemm(p);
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

Status run(const ScoreParams& p, const Cpu& cpu) { return run(as_gemm(p), cpu); }

Status run(const ScoreParams& p, const Gpu& gpu) {
  if constexpr (kBuiltForHopper) {
    if (uses_hopper(p, gpu)) {
      const bool few = p.tokens <= sm90::kFewTokens && !gpu.is_batch_invariant;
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
  return run_on(gpu, sum);
}

}  // namespace paddle_moe
