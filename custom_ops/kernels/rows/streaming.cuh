// How the combine and the row copy stream rows through memory.
#pragma once

#include <type_traits>

#include "kernels/common/dtype.cuh"
#include "kernels/common/l2.cuh"

namespace paddle_moe {

// The part of a row that a thread moves with one instruction: 16 bytes, or one element.
//
// It stays in whole words until it is used. Held as elements it would take twice the registers,
// and splitting it would stall the thread on each load before it issued the next.
template <class T, int kSize>
struct Chunk {
  static constexpr bool kWide = sizeof(T) * kSize == sizeof(uint4);
  using Bits = std::conditional_t<kWide, uint4, Pack<T, kSize>>;

  Bits bits;

  // Rows are read once. The streaming hint keeps them from evicting data that is read again.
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

// DRAM loses time whenever it switches from writing to reading. So rows are prefetched into L2 in
// bursts: the first few tokens of each burst prefetch all the rows of a later burst.
struct Bursts {
  int tokens = 0;  // of a burst: a power of two, or 0 for no bursts
  int each = 0;    // how many tokens one token prefetches for
  int lead = 0;    // from a burst's first token to the first that it fetches for

  // A token reads `token_bytes`.
  static Bursts of(int64_t token_bytes, int each, int burst_bytes, int lead_bytes) {
    if (token_bytes > 64 << 10) return {};
    int tokens = each;
    while (2 * tokens * token_bytes <= burst_bytes) tokens *= 2;
    return {tokens, each, static_cast<int>(lead_bytes / token_bytes) + tokens / 2};
  }

  // The first of the `each` tokens that `token` fetches for, or −1.
  __device__ __forceinline__ int64_t fetched_by(int64_t token, int all_tokens) const {
    const int in_burst = token & (tokens - 1);
    const int64_t first = token + in_burst * (each - 1) + lead;
    return in_burst * each < tokens && first + each <= all_tokens ? first : -1;
  }
};

}  // namespace paddle_moe
