// The grouped GEMMs for Hopper. kernel.cuh gives the overview.
#pragma once

#include "kernels/gemm/backward.h"

namespace paddle_moe::sm90 {

// True for float16 and bfloat16 whose rows start on 16-byte boundaries.
bool can_run(const GemmParams& params);
bool can_run(const IntermediateGradParams& params);
bool can_run(const WeightGradParams& params);

Status run(const GemmParams& params, const Gpu& gpu);
Status run(const IntermediateGradParams& params, const Gpu& gpu);
Status run(const WeightGradParams& params, const Gpu& gpu);

}  // namespace paddle_moe::sm90
