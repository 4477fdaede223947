// The activations, once, for every back end.
#pragma once

#include <cmath>
#include <type_traits>

#include "kernels/common/arithmetic.h"

namespace paddle_moe {

// Exported models store these numbers: only append.
enum class Activation {
  kNone,
  kSwiglu,
  kGeglu,
  kClampedSwiglu,
  kGelu,
  kGeluTanh,
  kRelu,
  kSilu,
  kCount
};

MOE_HOST_DEVICE constexpr bool is_gated(Activation a) {
  return a == Activation::kSwiglu || a == Activation::kGeglu || a == Activation::kClampedSwiglu;
}

struct ExactMath {
  MOE_HOST_DEVICE static float sigmoid(float x) { return 1.f / (1.f + expf(-x)); }
  MOE_HOST_DEVICE static float normal_cdf(float x) { return 0.5f * (1.f + erff(x * 0.70710678f)); }
};

// `up` counts only in gated activations. Comparisons stand in for fminf and fmaxf, which hide NaN.
template <Activation kActivation, class Math = ExactMath>
MOE_HOST_DEVICE float activate(float x, float up) {
  if constexpr (kActivation == Activation::kSwiglu) {
    return x * Math::sigmoid(x) * up;
  } else if constexpr (kActivation == Activation::kGeglu) {
    return x * Math::normal_cdf(x) * up;
  } else if constexpr (kActivation == Activation::kClampedSwiglu) {
    constexpr float kLimit = 7.f;
    x = x > kLimit ? kLimit : x;
    up = up > kLimit ? kLimit : (up < -kLimit ? -kLimit : up);
    return x * Math::sigmoid(1.702f * x) * (up + 1.f);
  } else if constexpr (kActivation == Activation::kGelu) {
    return x * Math::normal_cdf(x);
  } else if constexpr (kActivation == Activation::kGeluTanh) {
    return x * Math::sigmoid(1.59576912f * x * (1.f + 0.044715f * x * x));  // 1 + tanh z = 2σ(2z)
  } else if constexpr (kActivation == Activation::kRelu) {
    return x < 0.f ? 0.f : x;
  } else if constexpr (kActivation == Activation::kSilu) {
    return x * Math::sigmoid(x);
  } else {
    return x;
  }
}

// Calls f with `activation` as a compile-time constant, so that the branch stays out of f's loops.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <int kCandidate = 0, class F>
MOE_HOST_DEVICE void with_activation(Activation activation, F&& f) {
  constexpr auto kThis = static_cast<Activation>(kCandidate);
  if constexpr (kThis != Activation::kCount) {
    if (activation == kThis) {
      f(std::integral_constant<Activation, kThis>{});
    } else {
      with_activation<kCandidate + 1>(activation, f);
    }
  }
}

}  // namespace paddle_moe
