// What wgmma and mma.sync have in common. Four warps make the 64 rows of an M side.
#pragma once

#include <type_traits>

namespace paddle_moe {

// Thread t of a warp holds these accumulators of an MMA, for each j below N / 8 and i below 4:
//   acc[4j + i]:  m = accumulator_row() + 8·(i / 2),  n = 8j + accumulator_column() + i % 2
__device__ __forceinline__ int accumulator_row() {
  return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
}

__device__ __forceinline__ unsigned accumulator_column() { return threadIdx.x % 4 * 2; }

// Calls f with the least multiple of kStep that covers `n`, as a constant found by bisection.
template <int kStep, int kLeast, int kMost, class F>
__device__ __forceinline__ void with_mma_n(int n, F&& f) {
  constexpr int kMiddle = (kLeast + kMost) / 2 / kStep * kStep;
  if constexpr (kLeast == kMost) {
    f(std::integral_constant<int, kLeast>{});
  } else if (n <= kMiddle) {
    with_mma_n<kStep, kLeast, kMiddle>(n, f);
  } else {
    with_mma_n<kStep, kMiddle + kStep, kMost>(n, f);
  }
}

}  // namespace paddle_moe
