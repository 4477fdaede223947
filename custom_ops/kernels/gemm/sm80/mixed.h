// The dense GEMMs of a float32 router on 16-bit tokens, on the tensor cores of sm_80 and later:
// its logits, and the gradients of x and of its weight.
#pragma once

#include "kernels/gemm/backward.h"

namespace paddle_moe::mixed {

bool can_run(const GemmParams& params, const Gpu& gpu);
bool can_run(const WeightGradParams& params, const Gpu& gpu);

Status run(const GemmParams& params, const Gpu& gpu);
Status run(const WeightGradParams& params, const Gpu& gpu);

}  // namespace paddle_moe::mixed
