// The choice between the GPU back ends.
#pragma once

#include "kernels/gemm/gemm.h"

namespace paddle_moe {

#ifdef PADDLE_MOE_WITH_SM90
constexpr bool kBuiltForHopper = true;
#else
constexpr bool kBuiltForHopper = false;
#endif

Status check_backend_setting();
bool allows_hopper(const Gpu& gpu);
bool uses_hopper(const GemmParams& params, const Gpu& gpu);

}  // namespace paddle_moe
