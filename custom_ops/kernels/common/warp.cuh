// Sums and maxima over a whole warp. Every lane gets a result.
#pragma once

#include "kernels/common/launch.cuh"

namespace paddle_moe {

// Shows the compiler that a warp's lanes agree, so that it may use uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

// Keeps a lane's own value in a register, since the compiler does not repeat a shuffle.
__device__ __forceinline__ int pinned(int value) {
  return __shfl_sync(kWholeWarp, value, threadIdx.x);
}

template <class T, class Op>
__device__ __forceinline__ T warp_reduce(T value, Op op) {
  for (int step = 16; step > 0; step /= 2) {
    value = op(value, __shfl_xor_sync(kWholeWarp, value, step));
  }
  return value;
}

__device__ __forceinline__ float warp_sum(float value) {
  return warp_reduce(value, [](float a, float b) { return a + b; });
}

__device__ __forceinline__ int warp_sum(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kWholeWarp, value);
#else
  return warp_reduce(value, [](int a, int b) { return a + b; });
#endif
}

// Over this lane and those before it.
__device__ __forceinline__ int warp_running_sum(int value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, value, step);
    if (threadIdx.x % 32 >= step) value += earlier;
  }
  return value;
}

__device__ __forceinline__ uint32_t warp_max(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kWholeWarp, value);
#else
  return warp_reduce(value, [](uint32_t a, uint32_t b) { return max(a, b); });
#endif
}

}  // namespace paddle_moe
