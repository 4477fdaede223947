// int4 in groups of 32, 64 or 128 inputs, with or without zero points, as GPTQ, AWQ and
// compressed-tensors publish it. Codes and zero points are two's complement.
//
// The scales have x's dtype, which keeps them as small as they are on disk, and lets the tuned
// kernels multiply by them as they are. Those kernels learn the rest from the Variant.
#pragma once

#include "kernels/common/codecs.h"
#include "kernels/formats/groups.h"
#include "kernels/formats/integer/format.h"

namespace paddle_moe {

struct GroupedInt4 : IntegerFormat<4, kSliceK> {
  // A tile has a row of scales for each group. The codes of each block of 128 inputs are followed
  // by a row of zero points for each of its groups.
  //
  // The four threads with the same columns share a word of that row. Rotated right by 8 · box, it
  // has the zero point of their first column at bit 0, and the second's at bit 20.
  struct Order : FragmentOrder<IntegerFormat> {
    static constexpr int kZeroRowBytes = kTileColumns / 2, kSecondZeroAt = 20;

    int group_k;

    MOE_HOST_DEVICE Order(MatrixShape shape, Variant variant)
        : FragmentOrder(shape, variant), group_k(variant.group_k) {
      trailer_bytes = variant.has_zero_points ? block_groups() * kZeroRowBytes : 0;
    }

    // These two divide without a division.
    MOE_HOST_DEVICE int block_groups() const { return 4 >> group_k / kBox; }
    MOE_HOST_DEVICE int group_of(unsigned k) const { return k / kSliceK >> group_k / kBox; }

    MOE_HOST_DEVICE int64_t tile_scales() const {
      return int64_t{blocks()} * block_groups() * kTileColumns;
    }
    MOE_HOST_DEVICE Axes scale_axes() const {
      return {tiles(), blocks(), block_groups() * kTileColumns};
    }

    // A thread's four scales in two adjacent boxes lie side by side.
    MOE_HOST_DEVICE int64_t scale_index(int half, int n, int k) const {
      const int index = box(half, n);
      return index / kTileBoxes * tile_scales() + int64_t{group_of(k)} * kTileColumns +
             (index % kTileBoxes / 2 * 32 + column_pair(n)) * 4 + index % 2 * 2 + n % 16 / 8;
    }

    // The first byte of a row of zero points, within a tile.
    MOE_HOST_DEVICE int64_t zero_row(unsigned k) const {
      return int64_t{k / kScaleBlock} * block_bytes() + kBlockBytes +
             group_of(k % kScaleBlock) * kZeroRowBytes;
    }

    MOE_HOST_DEVICE int zero_point(const uint8_t* values, int half, int n, int k) const {
      if (!trailer_bytes) return 0;
      const int bit = zero_bit(box(half, n) % kTileBoxes, n % 16 / 8);
      return decode(values[zero_word(half, n, k) + bit / 8] >> bit % 8 & kMask);
    }

    // zero_at(half, n) gives any zero point of k's group. Eight columns share a word, which the
    // first of them writes.
    template <class ZeroAt>
    MOE_HOST_DEVICE void write_zero_points(uint8_t* values, int half, int n, int k,
                                           ZeroAt&& zero_at) const {
      if (!trailer_bytes || box(half, n) % kTileBoxes > 0 || n % 16 >= 8) return;
      uint32_t word = 0;
      for (int i = 0; i < 2 * kTileBoxes; ++i) {
        const int index = i / 2, column = n + index / halves * kBox + i % 2 * 8;
        word |= uint32_t(zero_at(index % halves, column) & kMask) << zero_bit(index, i % 2);
      }
      *reinterpret_cast<uint32_t*>(values + zero_word(half, n, k)) = word;
    }

   private:
    MOE_HOST_DEVICE static int column_pair(int n) { return n % kBox / 16 * 8 + n % 8; }
    MOE_HOST_DEVICE static int zero_bit(int box, int column) {
      return (8 * box + kSecondZeroAt * column) % 32;
    }
    MOE_HOST_DEVICE int64_t zero_word(int half, int n, int k) const {
      return box(half, n) / kTileBoxes * tile_bytes() + zero_row(k) + 4 * column_pair(n);
    }
  };
};

template <>
inline constexpr bool kScalesFollowX<GroupedInt4> = true;
template <>
inline constexpr bool kMayHaveZeroPoints<GroupedInt4> = true;

template <>
struct Groups<GroupedInt4> : FixedGroups<GroupedInt4> {
  MOE_HOST_DEVICE static int inputs(Variant variant) { return variant.group_k; }

  // Without a zero point, the extreme becomes −8, as in int4. With one, the 16 codes span the
  // range.
  MOE_HOST_DEVICE static Group<GroupedInt4> fit(Range range, Variant variant, DType dtype) {
    float scale =
        variant.has_zero_points ? range.most / 15.f - range.least / 15.f : range.extreme() / -8.f;
    codec::with_dtype(dtype, [&](auto type) { scale = type.widen(type.narrow(scale)); });
    const float least = dtype == DType::kFloat16 ? codec::Float16::kTiny : FLT_MIN;
    if (fabsf(scale) < least) scale = least;
    return {scale, variant.has_zero_points ? clamped(-8.f - rintf(range.least / scale)) : 0};
  }

  MOE_HOST_DEVICE static uint8_t encode(float weight, Group<GroupedInt4> group) {
    return clamped(rintf(weight / group.scale) + group.zero_point) & GroupedInt4::kMask;
  }

  MOE_HOST_DEVICE static float load(const void* scales, DType dtype, int64_t index) {
    float scale;
    codec::with_dtype(dtype, [&](auto type) {
      scale = type.widen(static_cast<const typename decltype(type)::Bits*>(scales)[index]);
    });
    return scale;
  }

  MOE_HOST_DEVICE static void store(void* scales, DType dtype, int64_t index, float scale) {
    codec::with_dtype(dtype, [&](auto type) {
      static_cast<typename decltype(type)::Bits*>(scales)[index] = type.narrow(scale);
    });
  }

 private:
  MOE_HOST_DEVICE static int clamped(float code) { return fminf(fmaxf(code, -8.f), 7.f); }
};

}  // namespace paddle_moe
