// The router's GEMM on Hopper. Both kernels split K over the blocks of a cluster.
#pragma once

#include "kernels/routing/score.h"

namespace paddle_moe::sm90 {

constexpr int kFewTokens = 16;

inline bool can_run(const ScoreParams& p) {
  return p.x.dtype != DType::kFloat32 && p.experts <= 1 << 16 &&
         rows_aligned(p.x.data, 2 * p.hidden) && rows_aligned(p.w.data, 0);
}

Status score_few_tokens(const ScoreParams& params, const Gpu& gpu);
Status score_many_tokens(const ScoreParams& params, const Gpu& gpu);

}  // namespace paddle_moe::sm90
