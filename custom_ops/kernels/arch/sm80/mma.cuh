// One warp's product of 16 × 16 by 16 × 8, for tiles too small for wgmma.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "kernels/common/dtype.cuh"

namespace paddle_moe::sm90 {

template <class T>
using WarpMma = std::conditional_t<std::is_same_v<T, half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                   cute::SM80_16x8x16_F32BF16BF16F32_TN>;

}  // namespace paddle_moe::sm90
