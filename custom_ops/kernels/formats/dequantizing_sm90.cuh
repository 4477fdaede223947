// The Hopper side of the formats in fragment order. One bulk copy brings a step's weights, and each
// thread dequantises its own in registers, from where they enter the MMA.
#pragma once

#include "kernels/formats/fragments.cuh"
#include "kernels/formats/sm90.cuh"

namespace paddle_moe::sm90 {

__device__ __forceinline__ FragmentSource source_of(const Step& step, bool is_read_ahead = false) {
  return {step.boxes, step.scales, threadIdx.x % kGroupThreads, step.variant, is_read_ahead};
}

template <class Fragments>
__device__ __forceinline__ void read_step_scales(const Step& step, int consumer,
                                                 float (&scales)[kConsumerBoxes][2]) {
#pragma unroll
  for (int i = 0; i < 2 * kConsumerBoxes; ++i)
    scales[i / 2][i % 2] =
        Fragments::step_scale(source_of(step), consumer * kConsumerBoxes + i / 2, i % 2);
}

template <int kUsed, class Accumulators>
__device__ __forceinline__ void scale_accumulators(Accumulators& acc,
                                                   const float (&scales)[kConsumerBoxes][2]) {
#pragma unroll
  for (int box = 0; box < kConsumerBoxes; ++box) {
    fence_accumulators<kUsed>(acc[box]);
#pragma unroll
    for (int i = 0; i < kUsed; ++i) acc[box][i] *= scales[box][i / 2 % 2];
  }
}

template <class T, class F>
struct Dequantizing {
  using Element = T;
  using Fragments = paddle_moe::Fragments<T, F>;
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

  template <bool kIsSync, class Function>
  __device__ __forceinline__ static void with_fragments(Variant, Function&& f) {
    f(Fragments{});
  }

  // A scale that changes multiplies the weights. One that does not multiplies the accumulators,
  // after the last step.
  template <int kN, int kBoxes, int kLines>
  struct Mma : OverwritingMma {
    static constexpr int kFewRows = 64;

    template <class Accumulators>
    __device__ __forceinline__ static void issue_step(const Step& step, int consumer,
                                                      Accumulators& acc) {
      if constexpr (kN > kFewRows) {
        issue_with<Fragments>(step, consumer, acc);
      } else {
        HopperFormat<T, F>::template with_fragments<false>(
            step.variant, [&](auto fragments)
                              MOE_INLINE { issue_with<decltype(fragments)>(step, consumer, acc); });
      }
    }

    template <class Fragments, class Accumulators>
    __device__ __forceinline__ static void issue_with(const Step& step, int consumer,
                                                      Accumulators& acc) {
      float scales[kConsumerBoxes][2];
      read_step_scales<Fragments>(step, consumer, scales);
      // No load moves above a wgmma, so with registers to spare all come first.
      constexpr bool kReadsFirst = kN <= kFewRows && kLines == 2;
      Fragments all[kLines][kConsumerBoxes];
      const auto read = [&](int line, int box) {
        all[line][box].read(source_of(step, kReadsFirst), line, consumer * kConsumerBoxes + box);
      };
#pragma unroll
      for (int i = 0; kReadsFirst && i < kLines * kConsumerBoxes; ++i)
        read(i / kConsumerBoxes, i % kConsumerBoxes);
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        const uint32_t rows = (step.rows + line * step.line_bytes) / 16;
#pragma unroll
        for (int box = 0; box < kConsumerBoxes; ++box) {
          if (!kReadsFirst) read(line, box);
          const Fragments& fragments = all[line][box];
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
      if (step.is_last) scale_accumulators<kN / 2>(acc, scales);
    }
  };
};

template <class T, class F>
struct HopperFormat : Dequantizing<T, F> {};

}  // namespace paddle_moe::sm90
