// The Hopper side of the formats in fragment order. One bulk copy brings a step's weights, and each
// thread dequantises its own in registers, from where they enter the MMA.
#pragma once

#include "kernels/formats/fragment_order.h"
#include "kernels/formats/sm90.cuh"

namespace paddle_moe::sm90 {

// Two values of T in a word.
template <class T>
struct Pairs {
  static constexpr bool kIsHalf = std::is_same_v<T, half>;
  using Two = std::conditional_t<kIsHalf, half2, nv_bfloat162>;

  // For values that T holds exactly. Unlike a conversion, this folds into a constant.
  __device__ __forceinline__ static uint32_t twice(float value) {
    const uint32_t bits = __float_as_uint(value);
    const uint32_t one = kIsHalf
                             ? (bits >> 16 & 0x8000) | ((bits >> 13 & 0x3ffff) - ((127 - 15) << 10))
                             : bits >> 16;
    return one * 0x00010001;
  }

  __device__ __forceinline__ static uint32_t times(uint32_t a, uint32_t b) {
    const Two result = __hmul2(reinterpret_cast<const Two&>(a), reinterpret_cast<const Two&>(b));
    return reinterpret_cast<const uint32_t&>(result);
  }

  __device__ __forceinline__ static uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
    const Two result = __hfma2(reinterpret_cast<const Two&>(a), reinterpret_cast<const Two&>(b),
                               reinterpret_cast<const Two&>(c));
    return reinterpret_cast<const uint32_t&>(result);
  }
};

// A thread's words of one box.
template <class F>
struct BoxWords {
  alignas(16) uint32_t words[F::kBits];

  __device__ __forceinline__ void read(const Step& step, int line, int box) {
    using Order = typename F::Order;
    const uint4* first =
        &at_shared<uint4>(step.boxes + (line * Order::kTileBoxes + box) * Order::kBoxBytes);
#pragma unroll
    for (int i = 0; i < F::kBits / 4; ++i)
      reinterpret_cast<uint4*>(words)[i] = first[i * kGroupThreads + threadIdx.x % kGroupThreads];
  }
};

// The scale of one of a thread's two columns in a box, if a step has a float32 for each column.
__device__ __forceinline__ float column_scale(const Step& step, int box, int i) {
  return (&at_shared<float>(step.scales))[box * kLine + accumulator_row() + 8 * i];
}

// Fragments is a thread's part of one box, and has:
//
//   read(), pair(i)   its 16 pairs, as T
//   step_scale()      what the pairs of each of its two columns must still be multiplied by
//   kHasOneScale      whether that is the same in every step
template <class T, class F, class Fragments_>
struct DequantizingFormat {
  using Element = T;
  using Fragments = Fragments_;
  using Order = typename F::Order;
  using Scale = typename F::Scale;
  static constexpr int kMostRows = 160, kLineK = kLine, kArrivals = 1;
  static constexpr int kWeightBoxBytes = Order::kBoxBytes;
  static constexpr int kScaleBytes = kScaleBlock / (F::kGroupK ? Order::kScaleRowK : kScaleBlock) *
                                     Order::kRowScales * sizeof(Scale);
  static constexpr bool kQuantizesInput = false, kDequantizes = true;

  static Status describe(CUtensorMap*, const Weights&, MatrixShape, int) { return {}; }

  template <int kBoxes, int kLines>
  class WeightCopy {
    static_assert(kBoxes == Order::kTileBoxes && kLines * kLineK <= kScaleBlock);
    static constexpr int kLineOfBoxes = kBoxes * kWeightBoxBytes;
    static constexpr int kStepScaleBytes =
        (F::kGroupK ? ceil_div(kLines * kLineK, Order::kScaleRowK) : 1) * Order::kRowScales *
        sizeof(Scale);

   public:
    __device__ __forceinline__ explicit WeightCopy(const WeightTile& tile) {
      const Order order{tile.shape};
      const int64_t in_stack = int64_t{tile.expert} * order.tiles() + tile.n_tile;
      values_ = static_cast<const uint8_t*>(tile.weights.values) + in_stack * order.tile_bytes();
      scales_ = static_cast<const Scale*>(tile.weights.scales) + in_stack * order.tile_scales();
    }

    __device__ __forceinline__ void load(int first_line, uint8_t* boxes, uint8_t* scales,
                                         Barrier& full, int other_bytes, uint64_t hint) const {
      const int row = F::kGroupK ? unsigned(first_line) / (Order::kScaleRowK / kLineK) : 0;
      full.arrive_and_expect_tx(kLines * kLineOfBoxes + kStepScaleBytes + other_bytes);
      load_bytes(boxes, values_ + int64_t{first_line} * kLineOfBoxes, kLines * kLineOfBoxes, full,
                 hint);
      load_bytes(scales, scales_ + row * Order::kRowScales, kStepScaleBytes, full, hint);
    }

   private:
    const uint8_t* values_;
    const Scale* scales_;
  };

  __device__ __forceinline__ static void read_step_scales(const Step& step, int consumer,
                                                          float (&scales)[kConsumerBoxes][2]) {
#pragma unroll
    for (int i = 0; i < 2 * kConsumerBoxes; ++i)
      scales[i / 2][i % 2] = Fragments::step_scale(step, consumer * kConsumerBoxes + i / 2, i % 2);
  }

  // A scale that changes multiplies the weights. One that does not multiplies the accumulators,
  // after the last step.
  template <int kN, int kBoxes, int kLines>
  struct Mma : OverwritingMma {
    template <class Accumulators>
    __device__ __forceinline__ static void issue_step(const Step& step, int consumer,
                                                      Accumulators& acc) {
      float scales[kConsumerBoxes][2];
      read_step_scales(step, consumer, scales);
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        const uint32_t rows = (step.rows + line * step.line_bytes) / 16;
#pragma unroll
        for (int box = 0; box < kConsumerBoxes; ++box) {
          Fragments fragments;
          fragments.read(step, line, consumer * kConsumerBoxes + box);
          uint32_t weights[4][4];
#pragma unroll
          for (int i = 0; i < 16; ++i) {
            const float scale = scales[box][i % 2];
            uint32_t& pair = weights[i / 4][i % 4];
            pair = fragments.pair(i);
            if (!Fragments::kHasOneScale) pair = Pairs<T>::times(pair, pack<T>(scale, scale));
            cute::warpgroup_fence_operand(pair);
          }
          cute::warpgroup_arrive();
#pragma unroll
          for (int k = 0; k < 4; ++k) {
            issue<FromRegisters<T, kN>>(weights[k], sm90::describe(rows + k * kAlongLine), acc[box],
                                        line > 0 || k > 0 || !step.is_first,
                                        std::make_index_sequence<kN / 2>{});
          }
          cute::warpgroup_commit_batch();
        }
      }
      if (!Fragments::kHasOneScale) return;
      cute::warpgroup_wait<0>();
      if (!step.is_last) return;
#pragma unroll
      for (int box = 0; box < kConsumerBoxes; ++box) {
        fence_accumulators<kN / 2>(acc[box]);
#pragma unroll
        for (int i = 0; i < kN / 2; ++i) acc[box][i] *= scales[box][i / 2 % 2];
      }
    }
  };
};

}  // namespace paddle_moe::sm90
