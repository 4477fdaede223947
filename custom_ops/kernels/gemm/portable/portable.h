// The grouped GEMM for any GPU from sm_75, any dtype and any alignment.
#pragma once

#include "kernels/gemm/gemm.h"

namespace paddle_moe::portable {

Status run(const GemmParams& params, const Gpu& gpu);

}  // namespace paddle_moe::portable
