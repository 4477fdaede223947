#include "kernels/cpu/floats.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

namespace paddle_moe::cpu {
namespace {

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

struct Bfloat16 {
  using Bits = uint16_t;

  static float widen(Bits bits) { return bit_cast<float>(uint32_t{bits} << 16); }

  static Bits narrow(float value) {
    const auto bits = bit_cast<uint32_t>(value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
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

  static float widen(Bits bits) {
    const uint32_t code = bits & (kSign - 1);
    float magnitude =
        code >> kFraction ? bit_cast<float>((code << kDropped) + kRebias) : code * kTiny;
    if (code > kLargest) magnitude = kInfinite && code == kLargest + 1 ? INFINITY : NAN;
    return bits & kSign ? -magnitude : magnitude;
  }

  static Bits narrow(float value) {
    if (std::isnan(value)) return kSign - 1;
    const float magnitude = std::fabs(value);
    const auto bits = bit_cast<uint32_t>(magnitude);
    const uint32_t to_even = (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
    const uint32_t code = magnitude < kTiny * (1 << kFraction)
                              ? std::lrint(magnitude / kTiny)
                              : (bits - kRebias + to_even) >> kDropped;
    const uint32_t overflow = sizeof(Bits) == 1 ? kLargest : kLargest + 1;
    return (std::signbit(value) ? kSign : 0) | std::min(code, overflow);
  }
};

// float16 is written out too, because g++ has _Float16 only from version 12.
template <class F>
void with_format(DType dtype, F&& f) {
  if (dtype == DType::kBfloat16) return f(Bfloat16{});
  if (dtype == DType::kFloat16) return f(SmallFloat<5, 10, 0x7bff, true>{});
  if (dtype == DType::kFloat8E5m2) return f(SmallFloat<5, 2, 0x7b, true>{});
  f(SmallFloat<4, 3, 0x7e, false>{});
}

}  // namespace

void read(Floats source, int64_t offset, int64_t size, float* target) {
  if (source.dtype == DType::kFloat32) {
    std::copy_n(static_cast<const float*>(source.data) + offset, size, target);
    return;
  }
  with_format(source.dtype, [&](auto format) {
    const auto* bits = static_cast<const typename decltype(format)::Bits*>(source.data) + offset;
    for (int64_t i = 0; i < size; ++i) target[i] = format.widen(bits[i]);
  });
}

void write(const float* source, int64_t size, MutableFloats target, int64_t offset) {
  if (target.dtype == DType::kFloat32) {
    std::copy_n(source, size, static_cast<float*>(target.data) + offset);
    return;
  }
  with_format(target.dtype, [&](auto format) {
    auto* bits = static_cast<typename decltype(format)::Bits*>(target.data) + offset;
    for (int64_t i = 0; i < size; ++i) bits[i] = format.narrow(source[i]);
  });
}

}  // namespace paddle_moe::cpu
