// decode.h's functions, for Hopper. kernel.cuh gives the overview.
#pragma once

#include "kernels/decode/decode.h"

namespace paddle_moe::sm90 {

bool suits(const DecodeParams& params);
size_t scratch_bytes(const DecodeParams& params, const Gpu& gpu);
Status run(const DecodeParams& params, const Gpu& gpu);

}  // namespace paddle_moe::sm90
