// Bias and activation in registers, then a transposing write into the staging slot.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/gemm/sm90/mainloop.cuh"

namespace paddle_moe::sm90 {

// Each function costs one special-function instruction; their errors are below float16's rounding.
struct FastMath {
  __device__ __forceinline__ static float sigmoid(float x) {
    float tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(0.5f * x));
    return fmaf(0.5f, tanh, 0.5f);
  }

  // The polynomial is fitted so that x times this is within 3e-5 of gelu.
  __device__ __forceinline__ static float normal_cdf(float x) {
    const float square = fminf(x * x, 49.f);
    return sigmoid(x * fmaf(fmaf(-7.03034e-4f, square, 7.401129e-2f), square, 1.5950158f));
  }

  __device__ __forceinline__ static float exp(float x) { return __expf(x); }
};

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
__device__ __forceinline__ void add_bias(const GemmParams& p, const Tile& tile, int group,
                                         Sums& sums) {
  const T* bias = static_cast<const T*>(p.bias.data) + tile.expert * p.columns();
  const int in_box = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
  for (int product = 0; product < kProducts; ++product) {
    const WeightBox box =
        weight_box(is_gated(p.activation), tile.feature_tile, group * kProducts + product);
    float values[2];
    for (int i = 0; i < 2; ++i) {
      const int feature = box.first_feature + in_box + 8 * i;
      values[i] = feature < p.features ? float(bias[box.half * p.features + feature]) : 0.f;
    }
#pragma unroll
    for (int i = 0; i < kMaxRows / 2; ++i) sums[product][i] += values[i / 2 % 2];
  }
}

// A lane's address when its warp moves 16 rows by its 16 features between sums and swizzled lines.
__device__ __forceinline__ cute::uint128_t& lane_chunk(uint8_t (*lines)[kLineBytes],
                                                       unsigned thread = threadIdx.x) {
  const unsigned lane = thread % 32, warp = thread / 32 % 4;
  return reinterpret_cast<cute::uint128_t&>(
      lines[lane / 16 * 8 + lane % 8][16 * ((2 * warp + lane / 8 % 2) ^ (lane % 8))]);
}

// Writes value(i), for the eight sums that a thread has of 16 rows, with one line for each row.
template <class T, class Value>
__device__ __forceinline__ void write_rows(uint8_t (*lines)[kLineBytes], Value&& value) {
  cute::SM90_U16x8_STSM_T::copy(pack<T>(value(0), value(1)), pack<T>(value(2), value(3)),
                                pack<T>(value(4), value(5)), pack<T>(value(6), value(7)),
                                lane_chunk(lines));
}

// Rows past `rows` hold stale sums, which the store clips.
template <class T, Activation kActivation>
__device__ __forceinline__ void stage(const Sums& sums, int rows, Slot& slot) {
#pragma unroll
  for (int row = 0; row < kMaxRows; row += 16) {
    if (row % 32 == 0 && row >= rows) break;
#pragma unroll
    for (int product = 0; product < (is_gated(kActivation) ? 1 : kProducts); ++product) {
      write_rows<T>(slot.out[product] + row, [&](int i) {
        return activate<kActivation, FastMath>(sums[product][row / 2 + i], sums[1][row / 2 + i]);
      });
    }
  }
}

__device__ __forceinline__ void hand_to_storer(Shared& shared, int slot) {
  cutlass::arch::fence_view_async_shared();
  shared.staged[slot].arrive();
}

template <class T>
__device__ __forceinline__ void finish(const GemmParams& p, Shared& shared, const Tile& tile,
                                       int group, int slot, Sums& sums) {
  if (p.bias.data) add_bias<T>(p, tile, group, sums);
  with_activation(p.activation, [&](auto activation) {
    stage<T, decltype(activation)::value>(sums, tile.rows, shared.slots[slot]);
  });
  hand_to_storer(shared, slot);
}

}  // namespace paddle_moe::sm90
