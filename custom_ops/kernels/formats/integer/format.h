// int8 and int4: two's complement codes with float32 scales.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/formats/fragment_order.h"

namespace paddle_moe {

template <int kCodeBits, int kInputsInGroup>
struct IntegerFormat {
  static constexpr int kBits = kCodeBits, kGroupK = kInputsInGroup, kGroupN = 1;
  static constexpr bool kQuantizesInput = false;
  static constexpr int kSign = 1 << (kBits - 1), kMask = 2 * kSign - 1;

  using Scale = float;
  static constexpr Scale kNanScale = NAN;
  MOE_HOST_DEVICE static float factor(Scale scale) { return scale; }
  MOE_HOST_DEVICE static Scale normal(float scale) {
    return fabsf(scale) < FLT_MIN ? FLT_MIN : scale;
  }

  MOE_HOST_DEVICE static uint8_t encode(float weight, Scale scale) {
    return lesser<int>(rintf(weight / scale), kSign - 1) & kMask;
  }
  MOE_HOST_DEVICE static float decode(uint8_t code) { return (code ^ kSign) - kSign; }

  using Order = FragmentOrder<IntegerFormat>;
  static constexpr int kPlanes = 1;
  MOE_HOST_DEVICE static uint32_t put(uint32_t code, int pair, int /*plane*/) {
    return code << pair * kBits;
  }
  MOE_HOST_DEVICE static uint8_t get(uint32_t word, int pair, int /*plane*/) {
    return word >> pair * kBits & kMask;
  }
  MOE_HOST_DEVICE static int scale_place(int column, int /*k*/) { return column; }
};

// A scale for each column.
struct Int8 : IntegerFormat<8, 0> {
  MOE_HOST_DEVICE static Scale scale_for(float extreme) { return normal(fabsf(extreme) / 127.f); }
};

// A scale for each column and 128 inputs. The extreme becomes −8, so the scale may be negative.
// That uses all 16 codes, and has a fifth less squared error than ±7.
struct Int4 : IntegerFormat<4, kScaleBlock> {
  MOE_HOST_DEVICE static Scale scale_for(float extreme) { return normal(extreme / -8.f); }
};

}  // namespace paddle_moe
