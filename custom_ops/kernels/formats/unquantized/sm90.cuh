// Unquantised weights on Hopper: wgmma reads both operands from shared memory, as TMA leaves them.
#pragma once

#include "kernels/formats/sm90.cuh"
#include "kernels/formats/unquantized/format.h"

namespace paddle_moe::sm90 {

template <class T, bool kKMajor>
struct UnquantizedFormat {
  using Element = T;
  static constexpr int kMostRows = kMostMmaN, kLineK = kLine;
  static constexpr int kWeightBoxBytes = kBoxBytes, kScaleBytes = 0, kArrivals = 1;
  static constexpr bool kQuantizesInput = false, kDequantizes = false;

  static Status describe(CUtensorMap* map, const Weights& w, MatrixShape shape, int experts) {
    return TmaBoxes<kKMajor, 1>::describe(
        map, w.values, shape, experts,
        kKMajor ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : kFetchOneLine);
  }

  template <int kBoxes, int kLines>
  struct WeightCopy : TmaBoxes<kKMajor, kBoxes> {
    using Boxes = TmaBoxes<kKMajor, kBoxes>;
    using Boxes::Boxes;

    // It makes `full` expect `other_bytes` too.
    __device__ __forceinline__ void load(int first_line, uint8_t* boxes, uint8_t* /*scales*/,
                                         Barrier& full, int other_bytes, uint64_t hint) const {
      full.arrive_and_expect_tx(kLines * kBoxes * kBoxBytes + other_bytes);
      Boxes::template load<kLines>(first_line, boxes, full, hint);
    }
  };

  template <int kN, int kBoxes, int kLines>
  struct Mma : OverwritingMma {
    template <class Accumulators>
    __device__ __forceinline__ static void issue_step(const Step& step, int consumer,
                                                      Accumulators& acc) {
      using Wgmma = Instruction<T, kN, kKMajor ? gmma::Major::K : gmma::Major::MN>;
      constexpr int kAlongBox = kKMajor ? kAlongLine : kLineBytes;  // Otherwise K crosses 16 lines.
      const uint32_t weights = (step.boxes + consumer * kConsumerBoxes * kBoxBytes) / 16;
      cute::warpgroup_arrive();
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        const uint32_t rows = (step.rows + line * step.line_bytes) / 16;
#pragma unroll
        for (int k = 0; k < kLine / 16; ++k) {
#pragma unroll
          for (int box = 0; box < kConsumerBoxes; ++box) {
            issue<Wgmma>(
                sm90::describe(weights + (line * kBoxes + box) * kBoxBytes / 16 + k * kAlongBox),
                sm90::describe(rows + k * kAlongLine), acc[box],
                line > 0 || k > 0 || !step.is_first, std::make_index_sequence<kN / 2>{});
          }
        }
      }
      cute::warpgroup_commit_batch();
    }
  };
};

template <class T>
struct HopperFormat<T, Unquantized> : UnquantizedFormat<T, false> {};

template <class T>
struct HopperFormat<T, Transposed> : UnquantizedFormat<T, true> {};

}  // namespace paddle_moe::sm90
