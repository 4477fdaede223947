// The part of a row that a thread moves with one instruction: 16 bytes, or one element.
#pragma once

#include <type_traits>

#include "kernels/common/dtype.cuh"

namespace paddle_moe {

// It stays in whole words until it is used. Held as elements it would take twice the registers,
// and splitting it would stall the thread on each load before it issued the next.
template <class T, int kSize>
struct Chunk {
  static constexpr bool kWide = sizeof(T) * kSize == sizeof(uint4);
  using Bits = std::conditional_t<kWide, uint4, Pack<T, kSize>>;

  Bits bits;

  // Rows stream through once. Saying so leaves L2 to the indices and to what is reread.
  template <bool kStreams = true>
  __device__ __forceinline__ static Chunk read(const void* rows, int64_t index) {
    const Bits* source = static_cast<const Bits*>(rows) + index;
    if constexpr (kWide && kStreams) {
      return {__ldcs(source)};
    } else {
      return {*source};
    }
  }

  __device__ __forceinline__ void write(void* rows, int64_t index) const {
    Bits* target = static_cast<Bits*>(rows) + index;
    if constexpr (kWide) {
      __stcs(target, bits);
    } else {
      *target = bits;
    }
  }

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (kWide && std::is_same_v<T, bfloat16>) {
      const uint32_t word = (&bits.x)[i / 2];
      return __uint_as_float(i % 2 ? word & 0xffff0000u : word << 16);
    } else {
      return float(reinterpret_cast<const T*>(&bits)[i]);
    }
  }

  // Rounds value(i) for each element.
  template <class Value>
  __device__ __forceinline__ static Chunk of(Value&& value) {
    Chunk chunk;
    if constexpr (kWide && std::is_same_v<T, bfloat16>) {
      auto* pairs = reinterpret_cast<nv_bfloat162*>(&chunk.bits);
      for (int i = 0; i < kSize / 2; ++i)
        pairs[i] = __floats2bfloat162_rn(value(2 * i), value(2 * i + 1));
    } else {
      for (int i = 0; i < kSize; ++i) reinterpret_cast<T*>(&chunk.bits)[i] = T(value(i));
    }
    return chunk;
  }
};

}  // namespace paddle_moe
