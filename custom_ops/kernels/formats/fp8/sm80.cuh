// FP8 on sm80. On a card without FP8 tensor cores, both operands become float16 in registers, which
// is exact. A step is multiplied into fresh accumulators, which are then scaled and added.
#pragma once

#include "kernels/formats/fp8/format.h"
#include "kernels/formats/sm80.cuh"

namespace paddle_moe::sm80 {

// Two of a word's four codes, as float16 values that are 256 times too small.
__device__ __forceinline__ uint32_t e4m3_pair(uint32_t word, int which) {
  // Each byte becomes five bits of exponent and three of fraction. Only NaN carries into the fifth.
  const uint32_t codes = word & 0x7f7f7f7f,
                 magnitudes = codes | ((codes + 0x01010101) & 0x80808080);
  uint32_t pair;  // Each half is a magnitude below eight copies of its sign.
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(pair)
      : "r"(magnitudes), "r"(word), "r"(which ? 0xf3e2 : 0xd1c0));
  return pair << 7 & 0xff80ff80;
}

template <class T>
struct AmpereFormat<T, Fp8> {
  using Element = T;
  static constexpr int kStepK = kScaleBlock, kLines = 1;
  static constexpr int kRowScalesAt = kBoxes * kBoxBytes;
  static constexpr int kBoxScalesAt = kRowScalesAt + Narrow::kMostRows * sizeof(float);
  static constexpr int kWeightBytes = kBoxScalesAt + kLineBytes;
  static constexpr bool kQuantizesInput = true;

  // A thread copies one scale in each step.
  struct ScaleCopy {
    const float* next;
    uint32_t stride;
    int k_left;

    __device__ __forceinline__ void load(uint32_t scales) {
      if (k_left > 0) copy_float(scales + threadIdx.x * sizeof(float), next);
      next += stride, k_left -= kStepK;
    }
  };

  struct RowScaleCopy : ScaleCopy {
    // `row` is that of the thread's line, or negative.
    __device__ RowScaleCopy(const RowScales& scales, int row, int first_k, int end_k)
        : ScaleCopy{&scales.at(row, first_k / kStepK), scales.block_stride,
                    row < 0 ? 0 : end_k - first_k} {}

    __device__ void load(uint32_t stage) { ScaleCopy::load(stage + kRowScalesAt); }
  };

  class WeightCopy {
   public:
    __device__ __forceinline__ explicit WeightCopy(const WeightTile& tile) : values_(tile) {
      const Fp8::Order order{tile.shape};
      const auto [n, half] = tile.box(threadIdx.x % kBoxes);
      scales_ = {static_cast<const float*>(tile.weights.scales) +
                     order.scale_index(tile.expert * order.halves + half, n, tile.first_k),
                 1, threadIdx.x < kBoxes && n < order.shape_n ? tile.end_k - tile.first_k : 0};
    }

    __device__ __forceinline__ void load(uint32_t stage) {
      values_.load(stage);
      scales_.load(stage + kBoxScalesAt);
    }

   private:
    KMajorWeightCopy<1> values_;
    ScaleCopy scales_;
  };

  template <class Warp, int kGroups>
  class Mma {
   public:
    static constexpr bool kReadsAhead = kGroups <= 4;  // There are no registers for more.

    __device__ __forceinline__ void read(uint32_t stage, int phase) {
      read_fragments<true, Warp>(stage, phase, codes_[phase % 2]);
      if (phase < kLinePhases - 1) return;
      box_scales_ = (&at_shared<float2>(stage + kBoxScalesAt))[Warp::first_box() / 2];
      const float2* rows =
          &at_shared<float2>(stage + kRowScalesAt) + Warp::first_row() / 2 + threadIdx.x % 4;
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
        row_scales_[group] = rows[Warp::row_offset(group) / 2];
    }

    template <class Accumulators>
    __device__ __forceinline__ void multiply(int phase, const uint32_t* rows, Accumulators& acc) {
#pragma unroll
      for (int i = 0; phase == 0 && i < Warp::kFragments * 4 * kGroups; ++i)
        parts_[i / (4 * kGroups)][i % (4 * kGroups)] = 0.f;
      if constexpr (kHasE4m3Mma) {
#pragma unroll
        for (int i = 0; i < Warp::kFragments * kGroups; ++i) {
          const int f = i % Warp::kFragments, group = i / Warp::kFragments;
          warp_mma_e4m3(parts_[f] + 4 * group, codes_[phase % 2][f], rows + 2 * group);
        }
      } else {
        multiply_as_float16(phase, rows);
      }
      if (phase == kLinePhases - 1) add_parts(acc);
    }

    template <class Accumulators>
    __device__ __forceinline__ void finish(uint32_t /*stage*/, Accumulators&) const {}

   private:
    // ldmatrix gives a thread four adjacent codes of both operands. An MMA may take them in any
    // order along K, as long as it is the same for both.
    __device__ __forceinline__ void multiply_as_float16(int phase, const uint32_t* rows) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        uint32_t x[2 * kGroups];
#pragma unroll
        for (int i = 0; i < 2 * kGroups; ++i) x[i] = e4m3_pair(rows[i], which);
#pragma unroll
        for (int f = 0; f < Warp::kFragments; ++f) {
          uint32_t weights[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) weights[i] = e4m3_pair(codes_[phase % 2][f][i], which);
#pragma unroll
          for (int group = 0; group < kGroups; ++group)
            warp_mma<half>(parts_[f] + 4 * group, weights, x + 2 * group);
        }
      }
    }

    template <class Accumulators>
    __device__ __forceinline__ void add_parts(Accumulators& acc) const {
#pragma unroll
      for (int f = 0; f < Warp::kFragments; ++f) {
        const float box_scale =
            (f % 2 ? box_scales_.y : box_scales_.x) * (kHasE4m3Mma ? 1.f : 256.f * 256.f);
#pragma unroll
        for (int i = 0; i < 4 * kGroups; ++i) {
          const float row_scale = i % 2 ? row_scales_[i / 4].y : row_scales_[i / 4].x;
          acc[f][i] = fmaf(parts_[f][i], box_scale * row_scale, acc[f][i]);
        }
      }
    }

    uint32_t codes_[2][Warp::kFragments][4];
    float parts_[Warp::kFragments][4 * kGroups];
    float2 box_scales_, row_scales_[kGroups];
  };
};

}  // namespace paddle_moe::sm80
