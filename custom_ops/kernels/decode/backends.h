// The decode kernel that each back end has, and the calls that both can run.
#pragma once

#include "kernels/common/backend.h"
#include "kernels/decode/decode.h"

namespace paddle_moe {

namespace decode {
bool can_run(const DecodeParams& params);
size_t scratch_bytes(const DecodeParams& params, const Gpu& gpu, Backend backend);
}  // namespace decode

// instances/ compiles these for each format. They are hidden, so that a missing one fails to link.
namespace sm80::decode {
template <class Format>
[[gnu::visibility("hidden")]] Status run(const DecodeParams& params, const Gpu& gpu);
}

namespace sm90::decode {
template <class Format>
[[gnu::visibility("hidden")]] Status run(const DecodeParams& params, const Gpu& gpu);
}

}  // namespace paddle_moe
