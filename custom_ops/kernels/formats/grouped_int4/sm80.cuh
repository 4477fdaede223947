// Grouped int4 on sm80. Whatever the variant, a stage gets a row of scales and of zero points for
// each 32 inputs. That costs the copies nothing, and spares the main loop the variant's registers.
#pragma once

#include "kernels/formats/dequantizing_sm80.cuh"
#include "kernels/formats/grouped_int4/fragments.cuh"

namespace paddle_moe::sm80 {

template <class T, int kStepK>
struct AmpereFormat<T, GroupedInt4, kStepK> : Dequantizing<T, GroupedInt4, kStepK> {
  using Order = GroupedInt4::Order;
  static constexpr int kValueBytes = Dequantizing<T, GroupedInt4, kStepK>::kValueBytes;
  static constexpr int kScaleBytes = kGroupScalesAt + kStepK / kSliceK * kGroupScaleBytes;
  static constexpr int kWeightBytes = kValueBytes + kScaleBytes;

  class WeightCopy {
    static constexpr int kPassBytes = kThreads * kChunkBytes;

   public:
    // The first warp copies the zero points, and each of the next a row of scales.
    __device__ __forceinline__ explicit WeightCopy(const WeightTile& tile)
        : k_(tile.first_k), end_k_(tile.end_k) {
      const Order order(tile.shape, tile.weights.variant);
      const int64_t in_stack = int64_t{tile.expert} * order.tiles() + tile.n_tile;
      const char* values =
          static_cast<const char*>(tile.weights.values) + in_stack * order.tile_bytes();
      const unsigned at = threadIdx.x * kChunkBytes;
      values_ = values + at, block_bytes_ = order.block_bytes();
      const int row_bytes = at < kGroupScalesAt ? kZeroRowBytes : kGroupScaleBytes;
      if (at < kGroupScalesAt) {
        rows_ = values + order.zero_row(at / kZeroRowBytes * kSliceK % kStepK) + at % kZeroRowBytes;
        rows_stride_ = order.trailer_bytes ? block_bytes_ : 0;
      } else {
        const int row = order.group_of((at - kGroupScalesAt) / kGroupScaleBytes * kSliceK);
        rows_ = reinterpret_cast<const char*>(static_cast<const T*>(tile.weights.scales) +
                                              in_stack * order.tile_scales()) +
                row * kGroupScaleBytes + at % kGroupScaleBytes;
        rows_stride_ = order.block_groups() * kGroupScaleBytes;
      }
      rows_line_bytes_ = order.group_of(kLine) * row_bytes;
    }

    __device__ __forceinline__ void load(uint32_t stage) {
      const int block = k_ / kScaleBlock, line = kStepK < kScaleBlock ? k_ / kLine % 2 : 0;
      const int bytes = k_ < end_k_ ? kChunkBytes : 0;
      stage += threadIdx.x * kChunkBytes;
#pragma unroll
      for (int at = 0; at < kValueBytes; at += kPassBytes)
        copy_chunk(stage + at, values_ + line * kValueBytes + at, block, block_bytes_, bytes);
      if (threadIdx.x < kScaleBytes / kChunkBytes) {
        copy_chunk(stage + kValueBytes, rows_ + line * rows_line_bytes_, block, rows_stride_,
                   min(bytes, rows_stride_));
      }
      k_ += kStepK;
    }

   private:
    const char *values_, *rows_;
    int block_bytes_, rows_stride_;  // The second is 0 for zero points that are all zero.
    int rows_line_bytes_;
    unsigned k_, end_k_;
  };
};

}  // namespace paddle_moe::sm80
