// The grouped GEMM for Hopper. kernel.cuh gives the overview.
#pragma once

#include "kernels/gemm/gemm.h"
#include "kernels/routing/score.h"

namespace paddle_moe::sm90 {

// True for float16 and bfloat16 whose rows start on 16-byte boundaries.
bool can_run(const GemmParams& params);

Status run(const GemmParams& params, const Gpu& gpu);

// The router's product for few tokens.
bool can_run_skinny(const ScoreParams& params);
Status run_skinny(const ScoreParams& params, const Gpu& gpu);

}  // namespace paddle_moe::sm90
