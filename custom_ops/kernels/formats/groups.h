// The groups of weights that share a scale, for the code that serves every format: the conversions,
// and the CPU's and the portable GEMM.
#pragma once

#include <cmath>

#include "kernels/formats/weights.h"

namespace paddle_moe {

// The least and the greatest of some weights and zero. One NaN makes both NaN.
struct Range {
  float least = 0.f, most = 0.f;

  MOE_HOST_DEVICE void include(float weight) {
    if (weight != weight || weight < least) least = weight;
    if (weight != weight || weight > most) most = weight;
  }

  // The one further from zero, or of a pair ±a the negative one.
  MOE_HOST_DEVICE float extreme() const { return -least >= most && least < 0.f ? least : most; }
};

// A weight is (decode(code) − zero_point) · factor(scale).
template <class F>
struct Group {
  typename F::Scale scale;
  int zero_point = 0;
};

template <class F>
struct FixedGroups {
  using Scale = typename F::Scale;

  MOE_HOST_DEVICE static int inputs(Variant) { return F::kGroupK; }  // 0 means all
  MOE_HOST_DEVICE static int columns(Variant) { return F::kGroupN; }

  MOE_HOST_DEVICE static Group<F> fit(Range range, Variant, DType) {
    return {F::scale_for(range.extreme())};
  }
  MOE_HOST_DEVICE static Code<F> encode(float weight, Group<F> group) {
    return F::encode(weight, group.scale);
  }

  // The dtype matters only with kScalesFollowX.
  MOE_HOST_DEVICE static Scale load(const void* scales, DType, int64_t index) {
    return static_cast<const Scale*>(scales)[index];
  }
  MOE_HOST_DEVICE static void store(void* scales, DType, int64_t index, Scale scale) {
    static_cast<Scale*>(scales)[index] = scale;
  }
};

// A format whose groups depend on its Variant specialises this.
template <class F>
struct Groups : FixedGroups<F> {};

}  // namespace paddle_moe
