// Grouped int4 on Hopper. A step brings one row of scales, and of zero points, for each group.
#pragma once

#include "kernels/formats/dequantizing_sm90.cuh"
#include "kernels/formats/grouped_int4/fragments.cuh"

namespace paddle_moe::sm90 {

template <class Base, int kGroupK, bool kHasZeroPoints>
struct OfVariant : Base {
  __device__ __forceinline__ void read(FragmentSource source, int line, int box) {
    source.variant = {kGroupK, kHasZeroPoints};
    Base::read(source, line, box);
    if (kGroupK == 32 && kHasZeroPoints && source.is_read_ahead)
      Base::share_zero_points(source, line, box);
  }
};

template <class T>
struct HopperFormat<T, GroupedInt4> : Dequantizing<T, GroupedInt4> {
  using Order = GroupedInt4::Order;
  static constexpr int kScaleBytes = kGroupScalesAt + 4 * kGroupScaleBytes;

  template <bool kIsSync, int kGroupK, bool kHasZeroPoints>
  using Fastest = OfVariant<
      std::conditional_t<
          std::is_same_v<T, bfloat16> && !kHasZeroPoints, SymmetricFragments,
          std::conditional_t<kIsSync, UnscaledFragments<T, kGroupK>, Fragments<T, GroupedInt4>>>,
      kGroupK, kHasZeroPoints>;

  // With few rows, dequantising is the limit, so each variant has code of its own.
  template <bool kIsSync, class F>
  __device__ __forceinline__ static void with_fragments(Variant variant, F&& f) {
    if (!variant.has_zero_points) {
      if (variant.group_k == 32) return f(Fastest<kIsSync, 32, false>{});
      return f(Fastest<kIsSync, 64, false>{});
    }
    if (variant.group_k == 32) return f(Fastest<kIsSync, 32, true>{});
    if (variant.group_k == 64) return f(Fastest<kIsSync, 64, true>{});
    f(Fastest<kIsSync, 128, true>{});
  }

  // Each of the producer's instructions delays two consumer warps, so a step computes little.
  template <int kBoxes, int kLines>
  class WeightCopy {
    static_assert(kBoxes == Order::kTileBoxes && kLines * kLine <= kScaleBlock);
    static constexpr int kValueBytes = kLines * kBoxes * Order::kBoxBytes;

   public:
    __device__ __forceinline__ explicit WeightCopy(const WeightTile& tile) {
      const Order order(tile.shape, tile.weights.variant);
      const int64_t in_stack = int64_t{tile.expert} * order.tiles() + tile.n_tile;
      values_ = static_cast<const char*>(tile.weights.values) + in_stack * order.tile_bytes();
      scales_ = reinterpret_cast<const char*>(static_cast<const T*>(tile.weights.scales) +
                                              in_stack * order.tile_scales());
      block_bytes_ = order.block_bytes(),
      block_scale_bytes_ = order.block_groups() * kGroupScaleBytes;
      line_groups_ = order.group_of(kLine);
      const int groups = order.group_of(kLines * kLine - 1) + 1;
      scale_bytes_ = groups * kGroupScaleBytes,
      zero_bytes_ = order.trailer_bytes ? groups * kZeroRowBytes : 0;
    }

    __device__ __forceinline__ void load(unsigned first_line, uint8_t* boxes, uint8_t* scales,
                                         Barrier& full, int other_bytes, uint64_t hint) const {
      const unsigned block = first_line / 2, line = kLines == 1 ? first_line % 2 : 0;
      const char* values = values_ + uint64_t{block} * block_bytes_;
      full.arrive_and_expect_tx(kValueBytes + scale_bytes_ + zero_bytes_ + other_bytes);
      // Decode's stages have the scales right after the codes, so one copy brings the zero points
      // too.
      load_bytes(boxes, values + line * kValueBytes, kLines == 1 ? kValueBytes : block_bytes_, full,
                 hint);
      if (kLines == 1 && zero_bytes_) {
        load_bytes(scales, values + Order::kBlockBytes + line * line_groups_ * kZeroRowBytes,
                   zero_bytes_, full, hint);
      }
      load_bytes(
          scales + kGroupScalesAt,
          scales_ + uint64_t{block} * block_scale_bytes_ + line * line_groups_ * kGroupScaleBytes,
          scale_bytes_, full, hint);
    }

   private:
    const char *values_, *scales_;
    unsigned block_bytes_, block_scale_bytes_, line_groups_, scale_bytes_, zero_bytes_;
  };
};

}  // namespace paddle_moe::sm90
