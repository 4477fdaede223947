#include "kernels/cpu/floats.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace paddle_moe::cpu {
namespace {

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

float from_bfloat16(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

uint16_t to_bfloat16(float value) {
  const auto bits = bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Written out because g++ has _Float16 only from version 12.
float from_float16(uint16_t bits) {
  const uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
  const uint32_t normal = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
  const float magnitude = exponent == 0 ? fraction * 0x1p-24f : bit_cast<float>(normal);
  return bits >> 15 ? -magnitude : magnitude;
}

uint16_t to_float16(float value) {
  const float magnitude = std::fabs(value);
  const uint32_t sign = std::signbit(value) << 15, bits = bit_cast<uint32_t>(magnitude);
  if (std::isnan(value)) return 0x7fff;
  if (magnitude >= 65520.f) return sign | 0x7c00;
  if (magnitude < 0x1p-14f) return sign | std::lrint(magnitude * 0x1p24f);
  return sign | (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

}  // namespace

void read(Floats source, int64_t offset, int64_t size, float* target) {
  if (source.dtype == DType::kFloat32) {
    std::copy_n(static_cast<const float*>(source.data) + offset, size, target);
    return;
  }
  const uint16_t* bits = static_cast<const uint16_t*>(source.data) + offset;
  if (source.dtype == DType::kBfloat16) {
    for (int64_t i = 0; i < size; ++i) target[i] = from_bfloat16(bits[i]);
  } else {
    for (int64_t i = 0; i < size; ++i) target[i] = from_float16(bits[i]);
  }
}

void write(const float* source, int64_t size, MutableFloats target, int64_t offset) {
  if (target.dtype == DType::kFloat32) {
    std::copy_n(source, size, static_cast<float*>(target.data) + offset);
    return;
  }
  uint16_t* bits = static_cast<uint16_t*>(target.data) + offset;
  if (target.dtype == DType::kBfloat16) {
    for (int64_t i = 0; i < size; ++i) bits[i] = to_bfloat16(source[i]);
  } else {
    for (int64_t i = 0; i < size; ++i) bits[i] = to_float16(source[i]);
  }
}

}  // namespace paddle_moe::cpu
