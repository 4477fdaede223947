// The grouped GEMM for Hopper. kernel.cuh gives the overview.
#pragma once

#include "kernels/gemm/gemm.h"

namespace paddle_moe::sm90 {

// True for float16 and bfloat16 whose rows start on 16-byte boundaries.
bool can_run(const GemmParams& params);

Status run(const GemmParams& params, const Gpu& gpu);

}  // namespace paddle_moe::sm90
