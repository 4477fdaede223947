// The choice between the GPU back ends.
#pragma once

#include "kernels/common/target.h"

namespace paddle_moe {

#ifdef PADDLE_MOE_WITH_SM90
constexpr bool kBuiltForHopper = true;
#else
constexpr bool kBuiltForHopper = false;
#endif

// Whether the card, the build and PADDLE_MOE_BACKEND all permit the Hopper kernels.
bool allows_hopper(const Gpu& gpu);

}  // namespace paddle_moe
