// Integer weights, from shared memory to the tensor cores' registers.
#pragma once

#include "kernels/common/dtype.cuh"
#include "kernels/gemm/sm90/config.h"

namespace paddle_moe::sm90 {

// Turns pairs of integers into T in two instructions and no conversion. Their bits, made unsigned,
// go into a number whose last places count evenly, and a multiply-add takes the rest away. In
// float16 that number is 1024. bfloat16 counts evenly to 255 only among its subnormals, from where
// one multiplication reaches no higher than 1/64.
template <class T>
struct Dequantizer {
  static constexpr bool kIsHalf = std::is_same_v<T, half>;
  using Two = std::conditional_t<kIsHalf, half2, nv_bfloat162>;
  static constexpr float kUnit = kIsHalf ? 1.f : 1.f / 64;  // what the integer 1 becomes

  // The integers have `bits` bits, from bit `place` of each half of the word.
  __device__ __forceinline__ static uint32_t widen(uint32_t word, int bits, int place) {
    constexpr uint32_t kBoth = 0x00010001, kBase = kIsHalf ? 0x6400 : 0;
    const uint32_t sign = 1 << (bits - 1), mask = 2 * sign - 1;
    // (word & mask) ^ constant, which the compiler would split in two.
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;"
        : "+r"(word)
        : "r"(kBoth * (mask << place)), "r"(kBoth * (kBase | sign << place)));
    const float factor = (kIsHalf ? 1.f : 0x1p127f) / (1 << place);
    const float offset = (kIsHalf ? 1024 >> place : 0) + sign * kUnit;
    const Two pair = __hfma2(reinterpret_cast<const Two&>(word), twice(factor), twice(-offset));
    return reinterpret_cast<const uint32_t&>(pair);
  }

  // For values that T holds exactly. Unlike a conversion, this folds into a constant.
  __device__ __forceinline__ static Two twice(float value) {
    const uint32_t bits = __float_as_uint(value);
    const uint32_t one = kIsHalf
                             ? (bits >> 16 & 0x8000) | ((bits >> 13 & 0x3ffff) - ((127 - 15) << 10))
                             : bits >> 16;
    const uint32_t both = one * 0x00010001;
    return reinterpret_cast<const Two&>(both);
  }

  __device__ __forceinline__ static uint32_t times(uint32_t pair, uint32_t factors) {
    const Two product =
        __hmul2(reinterpret_cast<const Two&>(pair), reinterpret_cast<const Two&>(factors));
    return reinterpret_cast<const uint32_t&>(product);
  }
};

// A thread's weights of one box, which are 16 pairs: see KernelOrder.
template <class T, Format kFormat>
class IntegerBox {
  static constexpr bool kInt4 = kFormat == Format::kInt4;

 public:
  __device__ __forceinline__ void read(const uint4* box) {
#pragma unroll
    for (int i = 0; i < (kInt4 ? 1 : 2); ++i) {
      reinterpret_cast<uint4*>(words_)[i] = box[i * kGroupThreads + threadIdx.x % kGroupThreads];
    }
  }

  __device__ __forceinline__ uint32_t pair(int index) const {
    return kInt4
               ? Dequantizer<T>::widen(words_[index / 4] >> 8 * (index % 4 / 2), 4, 4 * (index % 2))
               : Dequantizer<T>::widen(words_[index / 2] >> 8 * (index % 2), 8, 0);
  }

 private:
  alignas(16) uint32_t words_[kInt4 ? 4 : 8];
};

}  // namespace paddle_moe::sm90
