// The activations and their derivatives, once, for every back end.
#pragma once

#include <cmath>

#include "kernels/common/type_list.h"

namespace paddle_moe {

// Only some activations read the two parameters.
struct Activation {
  int code = 0;  // the place in activations::All
  float alpha = 1.702f;
  float limit = 7.f;

  MOE_HOST_DEVICE bool is_identity() const { return code == 0; }
};

// An activation's value, and its derivatives by its two inputs.
struct Slopes {
  float value, by_x, by_up;
};

struct ExactMath {
  MOE_HOST_DEVICE static float sigmoid(float x) { return 1.f / (1.f + expf(-x)); }
  MOE_HOST_DEVICE static float normal_cdf(float x) { return 0.5f * (1.f + erff(x * 0.70710678f)); }
  MOE_HOST_DEVICE static float exp(float x) { return expf(x); }
};

// Each activation has value(x, up) and slopes(x, up), and only a gated one reads `up`. Math is
// ExactMath, or a back end's approximations.
namespace activations {

struct Ungated : Activation {
  static constexpr bool kGated = false;
};

struct Gated : Activation {
  static constexpr bool kGated = true;
};

// These use comparisons, because fminf and fmaxf would hide a NaN.
MOE_HOST_DEVICE float at_most(float x, float limit) { return x > limit ? limit : x; }
MOE_HOST_DEVICE float clip(float x, float limit) {
  return fabsf(x) > limit ? copysignf(limit, x) : x;
}

// The slopes of x · σ(z), where z has the derivative `dz`.
template <class Math>
MOE_HOST_DEVICE Slopes times_sigmoid(float x, float z, float dz) {
  const float sigmoid = Math::sigmoid(z), value = x * sigmoid;
  return {value, sigmoid + dz * (value - value * sigmoid), 0.f};
}

// The slopes of gate · up. A clamped input has no gradient.
MOE_HOST_DEVICE Slopes times_up(Slopes gate, float up, bool gate_clamped = false,
                                bool up_clamped = false) {
  return {gate.value * up, gate_clamped ? 0.f : gate.by_x * up, up_clamped ? 0.f : gate.value};
}

struct Identity : Ungated {
  MOE_HOST_DEVICE float value(float x, float) const { return x; }
  MOE_HOST_DEVICE Slopes slopes(float x, float) const { return {x, 1.f, 0.f}; }
};

struct Relu : Ungated {
  MOE_HOST_DEVICE float value(float x, float) const { return x < 0.f ? 0.f : x; }
  MOE_HOST_DEVICE Slopes slopes(float x, float) const {
    return {value(x, 0.f), x > 0.f ? 1.f : 0.f, 0.f};
  }
};

template <class Math>
struct Silu : Ungated {
  MOE_HOST_DEVICE float value(float x, float) const { return x * Math::sigmoid(x); }
  MOE_HOST_DEVICE Slopes slopes(float x, float) const { return times_sigmoid<Math>(x, x, 1.f); }
};

template <class Math>
struct Gelu : Ungated {
  MOE_HOST_DEVICE float value(float x, float) const { return x * Math::normal_cdf(x); }
  MOE_HOST_DEVICE Slopes slopes(float x, float) const {
    const float cdf = Math::normal_cdf(x);
    return {x * cdf, cdf + x * 0.39894228f * Math::exp(-0.5f * x * x), 0.f};
  }
};

// It uses 1 + tanh z = 2σ(2z).
template <class Math>
struct GeluTanh : Ungated {
  MOE_HOST_DEVICE float value(float x, float) const {
    return x * Math::sigmoid(1.59576912f * x * (1.f + 0.044715f * x * x));
  }
  MOE_HOST_DEVICE Slopes slopes(float x, float) const {
    const float cubic = 0.044715f * x * x;
    return times_sigmoid<Math>(x, 1.59576912f * x * (1.f + cubic),
                               1.59576912f * (1.f + 3.f * cubic));
  }
};

// Gate(x) · up
template <class Gate>
struct Glu : Gated {
  MOE_HOST_DEVICE float value(float x, float up) const { return Gate{}.value(x, 0.f) * up; }
  MOE_HOST_DEVICE Slopes slopes(float x, float up) const {
    return times_up(Gate{}.slopes(x, 0.f), up);
  }
};

// gpt-oss's: g · σ(alpha · g) · (clip(up) + 1), where g = min(x, limit).
template <class Math>
struct ClampedSwiglu : Gated {
  MOE_HOST_DEVICE float value(float x, float up) const {
    const float g = at_most(x, limit);
    return g * Math::sigmoid(alpha * g) * (clip(up, limit) + 1.f);
  }
  MOE_HOST_DEVICE Slopes slopes(float x, float up) const {
    const float g = at_most(x, limit);
    return times_up(times_sigmoid<Math>(g, alpha * g, alpha), clip(up, limit) + 1.f, x > limit,
                    fabsf(up) > limit);
  }
};

struct Relu2 : Ungated {
  MOE_HOST_DEVICE float value(float x, float) const { return x < 0.f ? 0.f : x * x; }
  MOE_HOST_DEVICE Slopes slopes(float x, float) const {
    return {value(x, 0.f), x < 0.f ? 0.f : 2.f * x, 0.f};
  }
};

// silu(min(x, limit)) · clip(up)
template <class Math>
struct SwigluLimitBefore : Gated {
  MOE_HOST_DEVICE float value(float x, float up) const {
    return Silu<Math>{}.value(at_most(x, limit), 0.f) * clip(up, limit);
  }
  MOE_HOST_DEVICE Slopes slopes(float x, float up) const {
    return times_up(Silu<Math>{}.slopes(at_most(x, limit), 0.f), clip(up, limit), x > limit,
                    fabsf(up) > limit);
  }
};

// min(silu(x), limit) · clip(up)
template <class Math>
struct SwigluLimitAfter : Gated {
  MOE_HOST_DEVICE float value(float x, float up) const {
    return at_most(Silu<Math>{}.value(x, 0.f), limit) * clip(up, limit);
  }
  MOE_HOST_DEVICE Slopes slopes(float x, float up) const {
    const Slopes gate = Silu<Math>{}.slopes(x, 0.f);
    return times_up({at_most(gate.value, limit), gate.by_x, 0.f}, clip(up, limit),
                    gate.value > limit, fabsf(up) > limit);
  }
};

// Exported models store the places in this list, so only append.
template <class Math>
using All = TypeList<Identity, Glu<Silu<Math>>, Glu<Gelu<Math>>, ClampedSwiglu<Math>, Gelu<Math>,
                     GeluTanh<Math>, Relu, Silu<Math>, Glu<GeluTanh<Math>>, Relu2,
                     SwigluLimitBefore<Math>, SwigluLimitAfter<Math>>;

template <class... Functions>
constexpr unsigned gated_codes(TypeList<Functions...>) {
  unsigned codes = 0, bit = 1;
  ((codes |= Functions::kGated * bit, bit *= 2), ...);
  return codes;
}

}  // namespace activations

constexpr int kActivationCount = activations::All<ExactMath>::kSize;
constexpr unsigned kGatedCodes = activations::gated_codes(activations::All<ExactMath>{});

MOE_HOST_DEVICE bool is_gated(const Activation& activation) {
  return kGatedCodes >> activation.code & 1;
}

// Calls f with the activation in its own type, so that the choice stays out of f's loops.
template <class Math = ExactMath, class F>
MOE_HOST_DEVICE void with_activation(const Activation& activation, F&& f) {
  with_type_at(activations::All<Math>{}, activation.code, [&](auto function) {
    function.alpha = activation.alpha, function.limit = activation.limit;
    f(function);
  });
}

}  // namespace paddle_moe
