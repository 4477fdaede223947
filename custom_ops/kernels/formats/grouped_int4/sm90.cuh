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
  }
};

template <class T>
struct HopperFormat<T, GroupedInt4> : Dequantizing<T, GroupedInt4> {
  using Order = GroupedInt4::Order;
  static constexpr int kScaleBytes = kGroupScalesAt + 4 * kGroupScaleBytes;

  // With few rows, dequantising is the limit, so each variant has code of its own.
  template <bool kIsSync, class F>
  __device__ __forceinline__ static void with_fragments(Variant variant, F&& f) {
    using Any = Fragments<T, GroupedInt4>;
    using Symmetric = std::conditional_t<std::is_same_v<T, bfloat16>, SymmetricFragments, Any>;
    using WholeStep = std::conditional_t<kIsSync, WholeStepFragments<T>, Any>;
    if (!variant.has_zero_points) {
      if (variant.group_k == 32) return f(OfVariant<Symmetric, 32, false>{});
      return f(OfVariant<Symmetric, 64, false>{});
    }
    if (variant.group_k == 32) return f(OfVariant<Any, 32, true>{});
    if (variant.group_k == 64) return f(OfVariant<Any, 64, true>{});
    f(OfVariant<WholeStep, 128, true>{});
  }

  template <int kBoxes, int kLines>
  class WeightCopy {
    static_assert(kBoxes == Order::kTileBoxes && kLines * kLine <= kScaleBlock);
    static constexpr int kLineOfBoxes = kBoxes * Order::kBoxBytes;

   public:
    __device__ __forceinline__ explicit WeightCopy(const WeightTile& tile)
        : order_(tile.shape, tile.weights.variant) {
      const int64_t in_stack = int64_t{tile.expert} * order_.tiles() + tile.n_tile;
      values_ = static_cast<const uint8_t*>(tile.weights.values) + in_stack * order_.tile_bytes();
      scales_ = static_cast<const T*>(tile.weights.scales) + in_stack * order_.tile_scales();
    }

    __device__ __forceinline__ void load(unsigned first_line, uint8_t* boxes, uint8_t* scales,
                                         Barrier& full, int other_bytes, uint64_t hint) const {
      const unsigned k = first_line * kLine, rows = order_.group_of(kLines * kLine - 1) + 1;
      const int zero_bytes = order_.trailer_bytes ? rows * kZeroRowBytes : 0;
      full.arrive_and_expect_tx(kLines * kLineOfBoxes + rows * kGroupScaleBytes + zero_bytes +
                                other_bytes);
      load_bytes(boxes, values_ + order_.line_start(k), kLines * kLineOfBoxes, full, hint);
      if (zero_bytes) load_bytes(scales, values_ + order_.zero_row(k), zero_bytes, full, hint);
      load_bytes(scales + kGroupScalesAt,
                 scales_ + int64_t{order_.group_of(k)} * Order::kTileColumns,
                 rows * kGroupScaleBytes, full, hint);
    }

   private:
    Order order_;
    const uint8_t* values_;
    const T* scales_;
  };
};

}  // namespace paddle_moe::sm90
