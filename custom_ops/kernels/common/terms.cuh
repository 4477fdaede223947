// Pairs of 16-bit floats, and wider floats as sums of them.
//
// Tensor cores multiply 16-bit floats exactly. So they can multiply a float32 too, a term at a
// time: three bfloat16 terms hold all of its 24 bits.
#pragma once

#include <type_traits>

#include "kernels/common/dtype.cuh"

namespace paddle_moe {

template <class T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<T, half>) {
    const half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class T>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, half>) {
    return __half22float2(reinterpret_cast<const half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  }
}

// Returns the pair's largest term, and leaves in `rest` what that misses. The subtraction is exact.
template <class T>
__device__ __forceinline__ uint32_t take_term(float2& rest) {
  const uint32_t term = pack<T>(rest.x, rest.y);
  const float2 taken = unpack<T>(term);
  rest = {rest.x - taken.x, rest.y - taken.y};
  return term;
}

}  // namespace paddle_moe
