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
  MOE_HOST_DEVICE static float exp(float x) { return expf(x); }
};

constexpr float kSwigluLimit = 7.f;

// `up` counts only in gated activations. Comparisons stand in for fminf and fmaxf, which hide NaN.
template <Activation kActivation, class Math = ExactMath>
MOE_HOST_DEVICE float activate(float x, float up) {
  if constexpr (kActivation == Activation::kSwiglu) {
    return x * Math::sigmoid(x) * up;
  } else if constexpr (kActivation == Activation::kGeglu) {
    return x * Math::normal_cdf(x) * up;
  } else if constexpr (kActivation == Activation::kClampedSwiglu) {
    x = x > kSwigluLimit ? kSwigluLimit : x;
    up = up > kSwigluLimit ? kSwigluLimit : (up < -kSwigluLimit ? -kSwigluLimit : up);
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

// An activation's value, and its derivatives by its two inputs.
struct Slopes {
  float value, by_x, by_up;
};

// Of x · σ(z), where z has the derivative `slope`.
template <class Math>
MOE_HOST_DEVICE Slopes times_sigmoid(float x, float z, float slope) {
  const float sigmoid = Math::sigmoid(z), value = x * sigmoid;
  return {value, sigmoid + slope * (value - value * sigmoid), 0.f};
}

template <Activation kActivation, class Math = ExactMath>
MOE_HOST_DEVICE Slopes differentiate(float x, float up) {
  if constexpr (kActivation == Activation::kSwiglu || kActivation == Activation::kGeglu) {
    constexpr auto kGate =
        kActivation == Activation::kSwiglu ? Activation::kSilu : Activation::kGelu;
    const Slopes gate = differentiate<kGate, Math>(x, 0.f);
    return {gate.value * up, gate.by_x * up, gate.value};
  } else if constexpr (kActivation == Activation::kClampedSwiglu) {
    const bool x_clamped = x > kSwigluLimit, up_clamped = fabsf(up) > kSwigluLimit;
    x = x_clamped ? kSwigluLimit : x;
    up = (up_clamped ? copysignf(kSwigluLimit, up) : up) + 1.f;
    const Slopes gate = times_sigmoid<Math>(x, 1.702f * x, 1.702f);
    return {gate.value * up, x_clamped ? 0.f : gate.by_x * up, up_clamped ? 0.f : gate.value};
  } else if constexpr (kActivation == Activation::kGelu) {
    const float cdf = Math::normal_cdf(x);
    return {x * cdf, cdf + x * 0.39894228f * Math::exp(-0.5f * x * x), 0.f};
  } else if constexpr (kActivation == Activation::kGeluTanh) {
    const float cubic = 0.044715f * x * x;
    return times_sigmoid<Math>(x, 1.59576912f * x * (1.f + cubic),
                               1.59576912f * (1.f + 3.f * cubic));
  } else if constexpr (kActivation == Activation::kRelu) {
    return {x < 0.f ? 0.f : x, x > 0.f ? 1.f : 0.f, 0.f};
  } else if constexpr (kActivation == Activation::kSilu) {
    return times_sigmoid<Math>(x, x, 1.f);
  } else {
    return {x, 1.f, 0.f};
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
