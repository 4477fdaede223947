// decode.h's functions, for Hopper. kernel.cuh gives the overview.
#pragma once

#include "kernels/decode/decode.h"

namespace paddle_moe::sm90::decode {

bool can_run(const DecodeParams& params);
size_t scratch_bytes(const DecodeParams& params, const Gpu& gpu);

// instances/sm90 compiles this for each format. It is hidden, so that a missing one fails to link.
template <class Format>
[[gnu::visibility("hidden")]] Status run(const DecodeParams& params, const Gpu& gpu);

}  // namespace paddle_moe::sm90::decode
