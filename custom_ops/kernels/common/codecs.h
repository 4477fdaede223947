// The small float formats in plain arithmetic, which gives the same bits on the host and the
// device. Narrowing rounds to nearest, ties to even; FP8 saturates.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "kernels/common/dtype.h"

namespace paddle_moe::codec {

template <class To, class From>
MOE_HOST_DEVICE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct Float32 {
  using Bits = float;

  MOE_HOST_DEVICE static float widen(Bits bits) { return bits; }
  MOE_HOST_DEVICE static Bits narrow(float value) { return value; }
};

struct Bfloat16 {
  using Bits = uint16_t;

  MOE_HOST_DEVICE static float widen(Bits bits) { return bit_cast<float>(uint32_t{bits} << 16); }

  MOE_HOST_DEVICE static Bits narrow(float value) {
    const auto bits = bit_cast<uint32_t>(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// A format with kExponent and kFraction bits. kLargest is its largest finite code; those above are
// NaN, except that the next is infinity if kInfinite.
template <int kExponent, int kFraction, uint32_t kLargest, bool kInfinite>
struct SmallFloat {
  using Bits = std::conditional_t<kExponent + kFraction == 7, uint8_t, uint16_t>;
  static constexpr uint32_t kSign = 1 << (kExponent + kFraction);
  static constexpr int kBias = (1 << (kExponent - 1)) - 1, kDropped = 23 - kFraction;
  static constexpr uint32_t kRebias = (127 - kBias) << 23;
  static constexpr float kTiny = 1.f / (1 << (kBias - 1 + kFraction));  // the least above zero

  MOE_HOST_DEVICE static float widen(Bits bits) {
    const uint32_t code = bits & (kSign - 1);
    float magnitude =
        code >> kFraction ? bit_cast<float>((code << kDropped) + kRebias) : code * kTiny;
    if (code > kLargest) magnitude = kInfinite && code == kLargest + 1 ? INFINITY : NAN;
    return bits & kSign ? -magnitude : magnitude;
  }

  // Adding a power of two whose last place is the result's does the rounding, without a branch.
  MOE_HOST_DEVICE static Bits narrow(float value) {
    constexpr uint32_t kOverflow = sizeof(Bits) == 1 ? kLargest : kLargest + 1;
    constexpr uint32_t kLeastNormal = kRebias + (1 << 23);
    const float magnitude =
        lesser(fabsf(value), bit_cast<float>((kOverflow << kDropped) + kRebias));
    const uint32_t exponent = std::max(bit_cast<uint32_t>(magnitude) & 0x7f800000, +kLeastNormal);
    const uint32_t power = exponent + (kDropped << 23);
    const uint32_t code = bit_cast<uint32_t>(magnitude + bit_cast<float>(power)) - power +
                          ((exponent - kLeastNormal) >> kDropped);
    return value != value ? kSign - 1 : (bit_cast<uint32_t>(value) >> 31 ? kSign : 0) | code;
  }
};

// float16 is written out too, because g++ has _Float16 only from version 12.
using Float16 = SmallFloat<5, 10, 0x7bff, true>;
using E5m2 = SmallFloat<5, 2, 0x7b, true>;
using E4m3 = SmallFloat<4, 3, 0x7e, false>;

// Calls f with the codec of `dtype`.
template <class F>
MOE_HOST_DEVICE void with_dtype(DType dtype, F&& f) {
  if (dtype == DType::kFloat32) return f(Float32{});
  if (dtype == DType::kBfloat16) return f(Bfloat16{});
  if (dtype == DType::kFloat16) return f(Float16{});
  if (dtype == DType::kFloat8E5m2) return f(E5m2{});
  f(E4m3{});
}

}  // namespace paddle_moe::codec
