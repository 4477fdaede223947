// FP8 on Hopper. Its wgmma accumulates with few bits, and each K step has scales of its own. So a
// step is multiplied into fresh accumulators, which are then scaled and added in float32.
#pragma once

#include "kernels/formats/fp8/format.h"
#include "kernels/formats/sm90.cuh"

namespace paddle_moe::sm90 {

// A long run of multiply-adds keeps the other consumer from issuing its wgmma. From CUDA 12.9 ptxas
// breaks such runs up itself. Before that, this event does, which only a profiler could count.
__device__ __forceinline__ void let_other_warps_issue() {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
  asm volatile("pmevent 0;");
#endif
}

template <class T>
struct HopperFormat<T, Fp8> {
  struct Scales {
    float rows[kGroupThreads + kMmaNStep + 4];  // A bulk copy starts at a multiple of four.
    float boxes[4];
  };

  using Element = T;
  static constexpr int kMostRows = 128, kLineK = kScaleBlock;
  static constexpr int kWeightBoxBytes = kBoxBytes, kScaleBytes = sizeof(Scales);
  static constexpr int kArrivals = 2;  // The scales arrive by themselves.
  static constexpr bool kQuantizesInput = true, kDequantizes = false;

  // With rows on N, a thread needs a scale for every other accumulator, which costs more than the
  // MMA itself. With rows on M it needs only eight, so a tile of more rows has them there.
  static constexpr int kMostSwappedRows = 64;

  // The descriptor counts pairs of codes, so that its lines are those of the other formats.
  static Status describe(CUtensorMap* map, const Weights& w, MatrixShape shape, int experts) {
    shape.shape_k /= 2;
    return TmaBoxes<true, 1>::describe(map, w.values, shape, experts, kFetchOneLine);
  }

  // A step past K has only zeros in x, so it may repeat the last scale.
  __device__ __forceinline__ static void gather_row_scale(const RowScales& x_scales, int shape_k,
                                                          int token, int step, uint8_t* scales,
                                                          int row) {
    // Every step works this out again, so it avoids the longer signed division.
    const int last_block = uint32_t(shape_k - 1) / kScaleBlock;
    copy_float(reinterpret_cast<Scales*>(scales)->rows[row],
               &x_scales.at(token, min(step, last_block)));
  }

  template <int kBoxes, int kLines>
  class WeightCopy {
    static_assert(kLines == 1 && kBoxes <= 4);

   public:
    __device__ __forceinline__ explicit WeightCopy(const WeightTile& tile) : values_(tile) {
      const Fp8::Order order{tile.shape};
      const bool has_blocks = !tile.weights.variant.has_column_scales;
      last_block_ = has_blocks ? order.blocks() - 1 : 0;
#pragma unroll
      for (int i = 0; i < kBoxes; ++i) {
        const auto [n, half] = values_.boxes[i];
        scales_[i] =
            static_cast<const float*>(tile.weights.scales) +
            order.scale_index(tile.expert * order.halves + half, min(n, order.shape_n - 1), 0);
        if (!has_blocks) scales_[i] = &kNoBlockScale;
      }
    }

    __device__ __forceinline__ void load(int line, uint8_t* boxes, uint8_t* scales, Barrier& full,
                                         int other_bytes, uint64_t hint) const {
      full.arrive_and_expect_tx(kBoxes * kBoxBytes + other_bytes);
      values_.template load<1>(line, boxes, full, hint);
      const int block = min(line, last_block_);
#pragma unroll
      for (int i = 0; i < kBoxes; ++i)
        copy_float(reinterpret_cast<Scales*>(scales)->boxes[i], scales_[i] + block);
      arrive_after_copies(full);
    }

   private:
    TmaBoxes<true, kBoxes> values_;
    int last_block_;
    const float* scales_[kBoxes];
  };

  template <int kN, int kBoxes, int kLines>
  struct Mma {
    // It clears the unused accumulators too, or they would hold registers between tiles.
    template <int kAcc>
    __device__ __forceinline__ static void begin(float (&acc)[kConsumerBoxes][kAcc]) {
      clear_accumulators<kAcc>(acc);
    }

    template <class Accumulators>
    __device__ __forceinline__ static void issue_step(const Step& step, int consumer,
                                                      Accumulators& acc) {
      // The scales are read before the wgmma, after which another warp may release the stage.
      const Scales& scales = at_shared<Scales>(step.scales);
      float2 row_scales[kN / 8];
      float box_scales[kConsumerBoxes];
#pragma unroll
      for (int i = 0; i < kConsumerBoxes; ++i)
        box_scales[i] = scales.boxes[consumer * kConsumerBoxes + i];
#pragma unroll
      for (int j = 0; j < kN / 8; ++j) {
        const float* two = scales.rows + step.first_scale + 8 * j + step.lane_row;
        row_scales[j] = {two[0], two[1]};
      }
      constexpr int kAtOnce = kN <= 48 ? kConsumerBoxes : 1;  // There are no registers for more.
#pragma unroll
      for (int first = 0; first < kConsumerBoxes; first += kAtOnce) {
        float parts[kAtOnce][kN / 2];
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < 4 * kAtOnce; ++i) {
          const int k = i / kAtOnce, box = consumer * kConsumerBoxes + first + i % kAtOnce;
          issue<E4m3Instruction<kN>>(
              sm90::describe((step.boxes + box * kBoxBytes) / 16 + k * kAlongLine),
              sm90::describe(step.rows / 16 + k * kAlongLine), parts[i % kAtOnce], k > 0,
              std::make_index_sequence<kN / 2>{});
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<0>();
#pragma unroll
        for (int box = first; box < first + kAtOnce; ++box) {
          fence_accumulators(parts[box - first]);
#pragma unroll
          for (int i = 0; i < kN / 2; ++i) {
            const float scale =
                (i % 2 ? row_scales[i / 4].y : row_scales[i / 4].x) * box_scales[box];
            acc[box][i] = fmaf(parts[box - first][i], scale, acc[box][i]);
          }
          // Without this the next box would begin early, and need more registers.
          fence_accumulators<kN / 2>(acc[box]);
        }
      }
    }
  };

  // A consumer multiplies 64 rows, on the M side, by the tile's four boxes, two to an MMA.
  // Folded rows lie on N, and it multiplies them all by two of the boxes.
  struct RowsOnM {
    using Folded = Mma<kMmaNStep, 4, 1>;

    struct Accumulators {
      float on_m[2][kLine];
      float folded[kConsumerBoxes][kMmaNStep / 2];
    };

    __device__ __forceinline__ static void begin(Accumulators& acc) {
      clear_accumulators<kLine>(acc.on_m);
      Folded::begin(acc.folded);
    }

    __device__ __forceinline__ static void issue_folded(Step step, int consumer,
                                                        Accumulators& acc) {
      step.rows += kMostRows * kLineBytes, step.first_scale += kMostRows;
      Folded::issue_step(step, consumer, acc.folded);
    }

    // It calls meanwhile(is_first_half) while the wgmma of each half of the boxes run.
    template <class Meanwhile>
    __device__ __forceinline__ static void issue_step(const Step& step, int consumer,
                                                      Accumulators& acc, Meanwhile&& meanwhile) {
      const Scales& scales = at_shared<Scales>(step.scales);
      const float* mine = scales.rows + step.first_scale + consumer * kLine + accumulator_row();
      const float row_scales[] = {mine[0], mine[8]};
      const uint32_t rows = (step.rows + consumer * kBoxBytes) / 16;
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        const float box_scales[] = {scales.boxes[2 * pair], scales.boxes[2 * pair + 1]};
        const uint32_t boxes = (step.boxes + 2 * pair * kBoxBytes) / 16;
        float part[kLine];
        cute::warpgroup_arrive();
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          issue<E4m3Instruction<2 * kLine>>(sm90::describe(rows + k * kAlongLine),
                                            sm90::describe(boxes + k * kAlongLine), part, k > 0,
                                            std::make_index_sequence<kLine>{});
        }
        cute::warpgroup_commit_batch();
        meanwhile(pair == 0);
        cute::warpgroup_wait<0>();
        fence_accumulators(part);
#pragma unroll
        for (int i = 0; i < kLine; ++i) {
          float& sum = acc.on_m[pair][i];
          sum = fmaf(part[i], row_scales[i / 2 % 2] * box_scales[i / (kLine / 2)], sum);
          if (i % 8 == 7 && i < kLine / 2) let_other_warps_issue();
        }
        fence_accumulators(acc.on_m[pair]);
      }
    }
  };
};

}  // namespace paddle_moe::sm90
