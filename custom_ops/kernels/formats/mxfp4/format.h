// MXFP4: e2m1 codes, with a power of two for each column and 32 inputs.
#pragma once

#include "kernels/common/codecs.h"
#include "kernels/formats/fragment_order.h"

namespace paddle_moe {

struct Mxfp4 {
  static constexpr int kBits = 4, kGroupK = 32, kGroupN = 1;
  static constexpr bool kQuantizesInput = false;

  using Scale = uint8_t;  // 2^(scale − 127)
  static constexpr Scale kNanScale = 255;

  MOE_HOST_DEVICE static float factor(Scale scale) {
    if (scale == kNanScale) return NAN;
    return codec::bit_cast<float>(scale ? uint32_t{scale} << 23 : 1u << 22);
  }

  // This is the least scale that keeps the extreme within 6, which is 1.5 · 2².
  MOE_HOST_DEVICE static Scale scale_for(float extreme) {
    const auto bits = codec::bit_cast<uint32_t>(fabsf(extreme));
    const int scale = int(bits >> 23) - 2 + ((bits & 0x7fffff) > 0x400000);
    return scale < 0 ? 0 : scale;
  }

  // The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
  MOE_HOST_DEVICE static uint8_t encode(float weight, Scale scale) {
    const float size = fabsf(weight) / factor(scale);
    const int code =
        size < 2 ? rintf(2 * size) : (size < 4 ? rintf(size) + 2 : rintf(size / 2) + 4);
    return code | codec::bit_cast<uint32_t>(weight) >> 31 << 3;
  }

  MOE_HOST_DEVICE static float decode(uint8_t code) {
    const float magnitude = 0.5f * (0xc8643210u >> code % 8 * 4 & 15);
    return code & 8 ? -magnitude : magnitude;
  }

  using Order = FragmentOrder<Mxfp4>;
  static constexpr int kPlanes = 1;

  // A code's bits are those of a bfloat16 that is 2^126 times too small, if its sign lies at bit 15
  // and its magnitude at bits 8 to 6. This puts a word's pair there, among bits of the others.
  //
  // Three pairs need only a rotation. The fourth has the bits that they leave free, 0, 1, 3 and 4.
  // One multiplication moves those up by 2, 7 and 12 places at once, and no two copies collide.
  MOE_HOST_DEVICE static uint32_t align(uint32_t word, int pair) {
    return pair < 3 ? rotate_right(word, 3 * pair) : (word & 0x001b001b) * 0x1084;
  }

  MOE_HOST_DEVICE static uint8_t get(uint32_t word, int pair, int /*plane*/) {
    const uint32_t aligned = align(word, pair);
    return (aligned >> 12 & 8) | (aligned >> 6 & 7);
  }

  MOE_HOST_DEVICE static uint32_t put(uint32_t code, int pair, int /*plane*/) {
    if (pair == 3) return (code & 8) | (code >> 1 & 3) | (code & 1) << 4;
    return rotate_right((code & 8) << 12 | (code & 7) << 6, (32 - 3 * pair) % 32);
  }

  // A thread's four scales in a box make one word. Its low half belongs to the first column.
  MOE_HOST_DEVICE static int scale_place(int column, int k) {
    return (column / 16 * 8 + column % 8) * 4 + column % 16 / 8 * 2 + k / kGroupK;
  }
};

}  // namespace paddle_moe
