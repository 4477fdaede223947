// The tuned kernels' counterpart of ExactMath in activation.h.
#pragma once

namespace paddle_moe {

// Each function costs one special-function instruction; their errors are below float16's rounding.
struct FastMath {
  __device__ __forceinline__ static float sigmoid(float x) {
    float tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(0.5f * x));
    return fmaf(0.5f, tanh, 0.5f);
  }

  // The polynomial is fitted so that x times this is within 3e-5 of gelu.
  __device__ __forceinline__ static float normal_cdf(float x) {
    const float square = fminf(x * x, 49.f);
    return sigmoid(x * fmaf(fmaf(-7.03034e-4f, square, 7.401129e-2f), square, 1.5950158f));
  }

  __device__ __forceinline__ static float exp(float x) { return __expf(x); }
};

}  // namespace paddle_moe
