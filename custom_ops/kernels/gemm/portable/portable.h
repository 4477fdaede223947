// The grouped GEMMs for any GPU from sm_75, any dtype and any alignment.
#pragma once

#include "kernels/gemm/backward.h"

namespace paddle_moe::portable {

Status run(const GemmParams& params, const Gpu& gpu);
Status run(const WeightGradParams& params, const Gpu& gpu);

// The part of run() for quantised weights.
Status run_quantized(const GemmParams& params, const Gpu& gpu);

}  // namespace paddle_moe::portable
