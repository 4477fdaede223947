// Integer helpers that host and device code share.
#pragma once

#ifdef __CUDACC__
#define MOE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define MOE_HOST_DEVICE inline
#endif

namespace paddle_moe {

// For a ≥ 0. Safe up to the type's maximum, which (a + b - 1) / b is not.
template <class T>
MOE_HOST_DEVICE constexpr T ceil_div(T a, int b) {
  return a / b + (a % b != 0);
}

template <class T>
MOE_HOST_DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

}  // namespace paddle_moe
