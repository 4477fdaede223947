// bf12: a bfloat16's sign and 7 mantissa bits, with 4 bits of exponent. Each column has a power of
// two as its scale.
#pragma once

#include <cfloat>

#include "kernels/common/codecs.h"
#include "kernels/formats/fragment_order.h"

namespace paddle_moe {

struct Bf12 {
  static constexpr int kBits = 12, kGroupK = 0, kGroupN = 1;
  static constexpr bool kQuantizesInput = false;

  using Scale = float;
  static constexpr Scale kNanScale = NAN;
  MOE_HOST_DEVICE static float factor(Scale scale) { return scale; }

  // This is the extreme without its sign and mantissa.
  MOE_HOST_DEVICE static Scale scale_for(float extreme) {
    return fmaxf(codec::bit_cast<float>(codec::bit_cast<uint32_t>(extreme) & 0x7f800000), FLT_MIN);
  }

  // Every code is a number. The codec's are 256 times ours, which lie below 2.
  using Codec = codec::SmallFloat<4, 7, 0x7ff, false>;
  MOE_HOST_DEVICE static uint16_t encode(float weight, Scale scale) {
    return Codec::narrow(weight / scale * 256);
  }
  MOE_HOST_DEVICE static float decode(uint16_t code) { return Codec::widen(code) / 256; }

  using Order = FragmentOrder<Bf12>;
  static constexpr int kPlanes = 3;

  // A code's bits are those of a bfloat16 that is 2^112 times too small, if its sign lies at bit
  // 15. This gives the bits of a pair that one plane's word holds, in those places.
  //
  // Each of the first three pairs lies in place in one plane. That leaves four bits free in each
  // half of each word, and the fourth pair has those.
  MOE_HOST_DEVICE static uint32_t align(uint32_t word, int pair, int plane) {
    return rotate_right(word, rotation(pair, plane)) & mask(pair, plane);
  }

  MOE_HOST_DEVICE static uint16_t get(uint32_t word, int pair, int plane) {
    const uint32_t aligned = align(word, pair, plane);
    return (aligned >> 4 & 0x800) | (aligned & 0x7ff);
  }

  MOE_HOST_DEVICE static uint32_t put(uint32_t code, int pair, int plane) {
    const uint32_t aligned = (code & 0x800) << 4 | (code & 0x7ff);
    return rotate_right(aligned & mask(pair, plane), (32 - rotation(pair, plane)) % 32);
  }

  MOE_HOST_DEVICE static int scale_place(int column, int /*k*/) { return column; }

 private:
  MOE_HOST_DEVICE static int rotation(int pair, int plane) {
    if (pair < 3) return 0;
    return plane == 0 ? 28 : (plane == 1 ? 8 : 4);
  }

  MOE_HOST_DEVICE static uint32_t mask(int pair, int plane) {
    if (pair < 3) return pair == plane ? 0x87ff87ff : 0;
    return plane == 0 ? 0x80078007 : (plane == 1 ? 0x00780078 : 0x07800780);
  }
};

template <>
inline constexpr bool kIsForBfloat16<Bf12> = true;

}  // namespace paddle_moe
