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

// A thread's codes in a box, with the scales and zero points of each 32 inputs. Each word of those
// has a value for each of its two columns.
//
// read() only loads. Kernels read ahead, and any arithmetic would wait for the loads.
template <class T>
struct GroupedWords : IntegerFragments<T, GroupedInt4> {
  using Base = IntegerFragments<T, GroupedInt4>;
  using Two = Pairs<T>;
  static constexpr bool kHasOneScale = true;

  uint32_t scales[2], zero_points[2], zero_mask, zero_shift;
  int first_lane = -1;  // of the two that convert its zero points, if they are shared

  __device__ __forceinline__ static float step_scale(const FragmentSource&, int, int) {
    return 1 / Base::kUnit;
  }

  __device__ __forceinline__ void read(const FragmentSource& source, int line, int box) {
    Base::read(source, line, box);
    zero_mask = source.variant.has_zero_points ? 0x00f0000f : 0, zero_shift = 8 * box;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const unsigned row = (2 * line + i) >> source.variant.group_k / 64;
      scales[i] = read_scales(source, row, box);
      zero_points[i] =
          (&at_shared<uint32_t>(source.scales + row * kZeroRowBytes))[source.thread / 4];
    }
  }

  // Four lanes have the same columns. With groups of 32 and two boxes, each lane need then convert
  // only one of their four words of zero points in a line.
  __device__ __forceinline__ void share_zero_points(const FragmentSource& source, int line,
                                                    int box) {
    const uint32_t row = source.scales + (2 * line + source.thread % 2) * kZeroRowBytes;
    zero_points[0] = zero_points[1] = (&at_shared<uint32_t>(row))[source.thread / 4];
    zero_shift = 8 * ((box & -2) + source.thread / 2 % 2), first_lane = 2 * (box & 1);
  }

 protected:
  __device__ __forceinline__ static uint32_t read_scales(const FragmentSource& source, unsigned row,
                                                         unsigned box) {
    const uint64_t two_boxes = (&at_shared<uint64_t>(
        source.scales + kGroupScalesAt + row * kGroupScaleBytes))[box / 2 * 32 + source.thread / 4];
    return two_boxes >> box % 2 * 32;
  }

  // Code − zero point, exactly. The zero points are turned into numbers in the same way as the
  // codes, and at the same places.
  __device__ __forceinline__ uint32_t unscaled_pair(int i) const {
    uint32_t offsets = __funnelshift_r(zero_points[i / 8], zero_points[i / 8], zero_shift);
    offsets = mask_and_flip(offsets, zero_mask, Base::kIsHalf ? 0xd480e408 : 0x00800008);
    if (!Base::kIsHalf) offsets = Two::times(offsets, Two::of(-0x1p127f, -0x1p123f));
    // Unlike __shfl_sync, this form lets the compiler merge the shuffles of a group's pairs.
    if (first_lane >= 0)
      asm("shfl.sync.idx.b32 %0, %0, %1, 0x1c1f, -1;" : "+r"(offsets) : "r"(first_lane + i / 8));
    return this->shifted_pair(i, Two::twice_half(offsets, i % 2));
  }
};

// This serves every variant, and rounds a weight only once.
template <class T>
struct Fragments<T, GroupedInt4> : GroupedWords<T> {
  __device__ __forceinline__ uint32_t pair(int i) const {
    return Pairs<T>::times(this->unscaled_pair(i),
                           Pairs<T>::twice_half(this->scales[i / 8], i % 2));
  }
};

template <class T, int kGroups>
struct GroupsOnN;

// With few rows, a scale costs less if it multiplies its group's results instead.
template <class T, int kGroupK>
struct UnscaledFragments : GroupedWords<T> {
  static constexpr int kUnscaledGroupK = kGroupK;
  template <int kGroups>
  using OnN = GroupsOnN<T, kGroups>;

  __device__ __forceinline__ uint32_t pair(int i) const { return this->unscaled_pair(i); }

  // The integer unit is the busiest, so a bfloat16 is widened by multiplying: a float32 is that
  // value beside a zero.
  __device__ __forceinline__ float group_scale(int group, int i) const {
    const uint32_t twice = Pairs<T>::twice_half(this->scales[group], i);
    if (Pairs<T>::kIsHalf) return unpack<T>(twice).x;
    return __uint_as_float(Pairs<T>::fma(twice, Pairs<T>::of(0.f, 1.f), 0));
  }
};

// This group is a whole step.
template <class T>
struct UnscaledFragments<T, kScaleBlock> : GroupedWords<T> {
  static constexpr bool kHasOneScale = false;

  __device__ __forceinline__ static float step_scale(const FragmentSource& source, int box, int i) {
    const float2 scales = unpack<T>(GroupedWords<T>::read_scales(source, 0, box));
    return (i ? scales.y : scales.x) / GroupedWords<T>::kUnit;
  }

  __device__ __forceinline__ uint32_t pair(int i) const { return this->unscaled_pair(i); }
};

// With at most 8 / kGroups rows, that many groups of 32 share an MMA's columns. A thread's results
// then all belong to one of them, so it scales as seldom as if they were one group. It always
// reads zero points, so it serves only the variant that has them.
template <class T, int kGroups>
struct GroupsOnN : UnscaledFragments<T, 32 * kGroups> {
  using Words = GroupedWords<T>;
  static constexpr int kGroupsOnN = kGroups;

  __device__ __forceinline__ static float step_scale(FragmentSource source, int box, int i) {
    return UnscaledFragments<T, 32 * kGroups>::step_scale(from_own_group(source), box, i);
  }

  __device__ __forceinline__ void read(FragmentSource source, int line, int box) {
    source.variant = {32, true};
    Words::read(source, line, box);
    // The shortest loop has too little work to hide a shuffle behind.
    if (kGroups == 2) Words::share_zero_points(source, line, box);
    this->scales[0] = Words::read_scales(from_own_group(source), 2 * line, box);
  }

 private:
  __device__ __forceinline__ static FragmentSource from_own_group(FragmentSource source) {
    source.scales += source.thread % 4 / (4 / kGroups) * kGroupScaleBytes;
    return source;
  }
};

// Without zero points, 8 · scale is exact, so one multiply-add both scales a code and takes the 8
// away. As in MXFP4, the weights are made 2^32 too small, so that scales up to 2^26 fit.
struct SymmetricFragments : GroupedWords<bfloat16> {
  __device__ __forceinline__ static float step_scale(const FragmentSource&, int, int) {
    return 0x1p32f;
  }

  __device__ __forceinline__ uint32_t pair(int i) const {
    const uint32_t factors = Two::times(scales[i / 8], Two::of(0x1p101f, 0x1p97f));
    const uint32_t offsets = Two::times(scales[i / 8], Two::twice(-0x1p-29f));
    return Two::fma(unsigned_pair(i), Two::twice_half(factors, i % 2),
                    Two::twice_half(offsets, i % 2));
  }
};

}  // namespace paddle_moe
