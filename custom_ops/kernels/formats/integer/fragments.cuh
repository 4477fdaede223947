// Dequantising int8 and int4 in registers.
#pragma once

#include "kernels/formats/fragments.cuh"
#include "kernels/formats/integer/format.h"

namespace paddle_moe {

// (word & mask) ^ bits, which the compiler would split in two.
__device__ __forceinline__ uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// A pair of integers becomes T in two instructions, with no conversion. Their bits, made unsigned,
// go into a number whose last places count evenly, and a multiply-add takes the rest away. In
// float16 that number is 1024. bfloat16 counts evenly to 255 only among its subnormals, from where
// one multiplication reaches no higher than 1/64.
template <class T, class F>
struct IntegerFragments : BoxWords<F> {
  static constexpr bool kHasOneScale = F::kGroupK == 0, kIsHalf = Pairs<T>::kIsHalf;
  static constexpr float kUnit = kIsHalf ? 1.f : 1.f / 64;  // what the integer 1 becomes

  __device__ __forceinline__ static float step_scale(const FragmentSource& source, int box, int i) {
    return source.column_scale(box, i) / kUnit;
  }

  __device__ __forceinline__ uint32_t pair(int i) const {
    const float offset = (kIsHalf ? 1024 >> place(i) : 0) + F::kSign * kUnit;
    return shifted_pair(i, Pairs<T>::twice(-offset));
  }

 protected:
  __device__ __forceinline__ static int place(int i) { return i * F::kBits % 8; }

  __device__ __forceinline__ uint32_t unsigned_pair(int i) const {
    constexpr uint32_t kBoth = 0x00010001, kBase = kIsHalf ? 0x6400 : 0;
    return mask_and_flip(this->words[i * F::kBits / 16] >> (i * F::kBits % 16 - place(i)),
                         kBoth * (F::kMask << place(i)), kBoth * (kBase | F::kSign << place(i)));
  }

  __device__ __forceinline__ uint32_t shifted_pair(int i, uint32_t offsets) const {
    const float factor = (kIsHalf ? 1.f : 0x1p127f) / (1 << place(i));
    return Pairs<T>::fma(unsigned_pair(i), Pairs<T>::twice(factor), offsets);
  }
};

template <class T>
struct Fragments<T, Int8> : IntegerFragments<T, Int8> {};

template <class T>
struct Fragments<T, Int4> : IntegerFragments<T, Int4> {};

}  // namespace paddle_moe
