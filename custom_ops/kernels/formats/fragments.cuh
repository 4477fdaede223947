// How a thread dequantises its MMA fragments in registers, for the formats in fragment order.
#pragma once

#include "kernels/arch/sm80/instructions.cuh"
#include "kernels/common/terms.cuh"
#include "kernels/formats/fragment_order.h"

namespace paddle_moe {

// A K step of a tile, as addresses in shared memory.
struct FragmentSource {
  static constexpr int kBoxThreads = 128;

  uint32_t boxes;  // [line][box]
  uint32_t scales;
  unsigned thread;             // whose fragments these are, among the threads that share a box
  Variant variant;             // as the stage holds it
  bool is_read_ahead = false;  // Other work lies between read() and pair().

  // The scale of one of the thread's two columns in a box, if each column has a float32.
  __device__ __forceinline__ float column_scale(int box, int i) const {
    return (&at_shared<float>(scales))[box * 64 + thread / 32 * 16 + thread % 32 / 4 + 8 * i];
  }
};

// A thread's part of one box, for tokens of type T. Each format's fragments.cuh defines it with:
//
//   read(), pair(i)   its 16 pairs, as T
//   step_scale()      what the pairs of each of its two columns must still be multiplied by
//   kHasOneScale      whether that is the same in every step
template <class T, class F>
struct Fragments;

// The base of each Fragments.
template <class F>
struct BoxWords {
  // If not 0, the results of each so many inputs must be multiplied by their group_scale(). Only
  // Hopper's decode kernel does that.
  static constexpr int kUnscaledGroupK = 0;
  // That kernel may also give each of so many groups its own share of an MMA's eight columns.
  static constexpr int kGroupsOnN = 1;

  alignas(16) uint32_t words[F::kBits];

  __device__ __forceinline__ void read(const FragmentSource& source, int line, int box) {
    using Order = typename F::Order;
    const uint4* first =
        &at_shared<uint4>(source.boxes + (line * Order::kTileBoxes + box) * Order::kBoxBytes);
#pragma unroll
    for (int i = 0; i < F::kBits / 4; ++i)
      reinterpret_cast<uint4*>(words)[i] = first[i * FragmentSource::kBoxThreads + source.thread];
  }
};

// Two values of T in a word.
template <class T>
struct Pairs {
  static constexpr bool kIsHalf = std::is_same_v<T, half>;
  using Two = std::conditional_t<kIsHalf, half2, nv_bfloat162>;

  // For values that T holds exactly. Unlike a conversion, this folds into a constant.
  __device__ __forceinline__ static uint32_t of(float first, float second) {
    const auto narrow = [](float value) {
      const uint32_t bits = __float_as_uint(value);
      return kIsHalf ? (bits >> 16 & 0x8000) | ((bits >> 13 & 0x3ffff) - ((127 - 15) << 10))
                     : bits >> 16;
    };
    return narrow(first) | narrow(second) << 16;
  }

  __device__ __forceinline__ static uint32_t twice(float value) { return of(value, value); }

  // In this form it becomes a swizzle of the next instruction's operand, at no cost.
  __device__ __forceinline__ static uint32_t twice_half(uint32_t two, bool second) {
    if (second) {
      asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }"
          : "+r"(two));
    } else {
      asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(two));
    }
    return two;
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

}  // namespace paddle_moe
