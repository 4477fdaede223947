// Dequantising grouped int4 in registers.
//
// A step's scales in shared memory begin with room for four rows of zero points.
#pragma once

#include "kernels/formats/grouped_int4/format.h"
#include "kernels/formats/integer/fragments.cuh"

namespace paddle_moe {

constexpr int kZeroRowBytes = GroupedInt4::Order::kZeroRowBytes;
constexpr int kGroupScalesAt = 4 * kZeroRowBytes;
constexpr int kGroupScaleBytes = GroupedInt4::Order::kTileColumns * 2;  // of a row

// Each word that these give has a value for each of the thread's two columns in a box.
template <class T>
struct GroupedWords : IntegerFragments<T, GroupedInt4> {
  using Base = IntegerFragments<T, GroupedInt4>;
  static constexpr bool kHasOneScale = true;

  // `slice` counts a step's inputs in 32s.
  __device__ __forceinline__ static unsigned row_of(const FragmentSource& source, int slice) {
    return slice >> source.variant.group_k / 64;
  }

  __device__ __forceinline__ static uint32_t scales_of(const FragmentSource& source, unsigned row,
                                                       unsigned box) {
    const uint2 two_boxes = (&at_shared<uint2>(
        source.scales + kGroupScalesAt + row * kGroupScaleBytes))[box / 2 * 32 + source.thread / 4];
    return box % 2 ? two_boxes.y : two_boxes.x;
  }

  // What shifted_pair() must add to give code − zero point. The zero points are turned into numbers
  // in the same way as the codes, and at the same places.
  __device__ __forceinline__ static uint32_t offsets_of(const FragmentSource& source, unsigned row,
                                                        unsigned box) {
    uint32_t word = (&at_shared<uint32_t>(source.scales + row * kZeroRowBytes))[source.thread / 4];
    word = mask_and_flip(__funnelshift_r(word, word, 8 * box),
                         source.variant.has_zero_points ? 0x00f0000f : 0,
                         Base::kIsHalf ? 0xd480e408 : 0x00800008);
    return Base::kIsHalf ? word : Pairs<T>::times(word, Pairs<T>::of(-0x1p127f, -0x1p123f));
  }
};

// This serves every variant. Subtracting the zero point is exact, so a weight is rounded only once.
template <class T>
struct Fragments<T, GroupedInt4> : GroupedWords<T> {
  uint32_t scales[2], offsets[2];  // of each 32 inputs

  __device__ __forceinline__ static float step_scale(const FragmentSource&, int, int) {
    return 1 / Fragments::kUnit;
  }

  __device__ __forceinline__ void read(const FragmentSource& source, int line, int box) {
    GroupedWords<T>::read(source, line, box);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const unsigned row = this->row_of(source, 2 * line + i);
      scales[i] = this->scales_of(source, row, box);
      offsets[i] = this->offsets_of(source, row, box);
    }
  }

  __device__ __forceinline__ uint32_t pair(int i) const {
    return Pairs<T>::times(this->shifted_pair(i, Pairs<T>::twice_half(offsets[i / 8], i % 2)),
                           Pairs<T>::twice_half(scales[i / 8], i % 2));
  }
};

// If a group is a whole step of 128 inputs, its scale can multiply the step's few results instead.
template <class T>
struct WholeStepFragments : GroupedWords<T> {
  uint32_t offsets;

  __device__ __forceinline__ static float step_scale(const FragmentSource& source, int box, int i) {
    const float2 scales = unpack<T>(GroupedWords<T>::scales_of(source, 0, box));
    return (i ? scales.y : scales.x) / GroupedWords<T>::kUnit;
  }

  __device__ __forceinline__ void read(const FragmentSource& source, int line, int box) {
    GroupedWords<T>::read(source, line, box);
    offsets = this->offsets_of(source, 0, box);
  }

  __device__ __forceinline__ uint32_t pair(int i) const {
    return this->shifted_pair(i, Pairs<T>::twice_half(offsets, i % 2));
  }
};

// Without zero points, 8 · scale is exact, so one multiply-add both scales a code and takes the 8
// away. As in MXFP4, the weights are made 2^32 too small, so that scales up to 2^26 fit.
struct SymmetricFragments : GroupedWords<bfloat16> {
  using Two = Pairs<bfloat16>;

  uint32_t factors[2], offsets[2];

  __device__ __forceinline__ static float step_scale(const FragmentSource&, int, int) {
    return 0x1p32f;
  }

  __device__ __forceinline__ void read(const FragmentSource& source, int line, int box) {
    GroupedWords::read(source, line, box);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t scales = scales_of(source, row_of(source, 2 * line + i), box);
      factors[i] = Two::times(scales, Two::of(0x1p101f, 0x1p97f));
      offsets[i] = Two::times(scales, Two::twice(-0x1p-29f));
    }
  }

  __device__ __forceinline__ uint32_t pair(int i) const {
    return Two::fma(unsigned_pair(i), Two::twice_half(factors[i / 8], i % 2),
                    Two::twice_half(offsets[i / 8], i % 2));
  }
};

}  // namespace paddle_moe
