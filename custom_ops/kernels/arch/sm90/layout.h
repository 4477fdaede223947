// The sizes that Hopper's instructions fix, for host and device code.
#pragma once

#include "kernels/arch/lines.h"

namespace paddle_moe::sm90 {

constexpr int kGroupThreads = 128;  // a warpgroup

// The sizes of wgmma's N that wgmma.cuh provides.
constexpr int kMmaNStep = 16;
constexpr int kMostMmaN = 192;

}  // namespace paddle_moe::sm90
