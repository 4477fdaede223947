// FP8 on sm80. A step is multiplied into fresh accumulators, which are then scaled and added.
//
// On a card without FP8 tensor cores, both operands become float16, which is exact. An MMA may take
// K in any order that both share. So a step's first line has the first pair of each word of codes,
// and its second line has the other.
#pragma once

#include "kernels/formats/fp8/format.h"
#include "kernels/formats/sm80.cuh"

namespace paddle_moe::sm80 {

// Two of a word's four codes, as float16 values that are 256 times too small.
__device__ __forceinline__ uint32_t e4m3_pair(uint32_t word, int which) {
  // Each byte becomes five bits of exponent and three of fraction. Only NaN carries into the fifth.
  // It may carry on into the next byte, but that goes into the same sum, which is NaN anyway.
  const uint32_t magnitudes = word ^ ((word + 0x01010101) & 0x80808080);
  uint32_t pair;  // Each half is a magnitude below eight copies of its sign.
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(pair)
      : "r"(magnitudes), "r"(word), "r"(which ? 0xf3e2 : 0xd1c0));
  return pair << 7 & 0xff80ff80;
}

template <class T>
struct AmpereFormat<T, Fp8> {
  using Element = T;
  static constexpr int kStepK = kScaleBlock, kLines = 2;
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
      if (tile.weights.variant.has_column_scales) scales_.next = &kNoBlockScale, scales_.stride = 0;
    }

    __device__ __forceinline__ void load(uint32_t stage) {
      values_.load(stage);
      scales_.load(stage + kBoxScalesAt);
    }

   private:
    KMajorWeightCopy<1> values_;
    ScaleCopy scales_;
  };

  // Every warp needs all rows, so they are converted once, in shared memory. The codes have arrived
  // in the first of the two chunks.
  __device__ __forceinline__ static void dequantize_chunk(uint32_t first, uint32_t second) {
    if constexpr (kHasE4m3Mma) return;
    const uint4 codes = at_shared<uint4>(first);
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      at_shared<uint4>(line ? second : first) = {e4m3_pair(codes.x, line), e4m3_pair(codes.y, line),
                                                 e4m3_pair(codes.z, line),
                                                 e4m3_pair(codes.w, line)};
    }
  }

  template <class Warp, int kGroups>
  class Mma {
   public:
    static constexpr int kPhases = (kHasE4m3Mma ? 1 : kLines) * kLinePhases;
    static constexpr bool kReadsAhead = kGroups <= 6;  // There are no registers for more.

    __device__ __forceinline__ void read(uint32_t stage, int phase) {
      if (phase < kLinePhases) read_fragments<true, Warp>(stage, phase, weights_[phase]);
      if (phase < kPhases - 1) return;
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
      for (int f = 0; f < Warp::kFragments; ++f) {
        for (int i = 0; phase == 0 && i < 4 * kGroups; ++i) parts_[f][i] = 0.f;
        uint32_t weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          uint32_t& word = weights_[phase % kLinePhases][f][i];
          weights[i] = word;
          if (!kHasE4m3Mma && phase < kLinePhases)
            weights[i] = e4m3_pair(word, 0), word = e4m3_pair(word, 1);
        }
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          if constexpr (kHasE4m3Mma) {
            warp_mma_e4m3(parts_[f] + 4 * group, weights, rows + 2 * group);
          } else {
            warp_mma<half>(parts_[f] + 4 * group, weights, rows + 2 * group);
          }
        }
      }
      if (phase == kPhases - 1) add_parts(acc);
    }

    template <class Accumulators>
    __device__ __forceinline__ void finish(uint32_t /*stage*/, Accumulators&) const {}

   private:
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

    uint32_t weights_[kLinePhases][Warp::kFragments][4];  // codes, and then the second line's pairs
    float parts_[Warp::kFragments][4 * kGroups];
    float2 box_scales_, row_scales_[kGroups];
  };
};

}  // namespace paddle_moe::sm80
