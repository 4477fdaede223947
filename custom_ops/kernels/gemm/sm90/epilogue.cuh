// Bias and activation in registers, then a transposing write into the staging slot.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/gemm/sm90/mainloop.cuh"

namespace paddle_moe::sm90 {

// One special-function instruction in place of two; its error is below float16's rounding.
struct FastSigmoid {
  __device__ __forceinline__ float operator()(float x) const {
    float tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(0.5f * x));
    return fmaf(0.5f, tanh, 0.5f);
  }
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

// The first of this thread's two features in a product.
__device__ __forceinline__ int feature_in_box() {
  return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
}

template <class T>
__device__ __forceinline__ void add_bias(const GemmParams& p, const Tile& tile, int group,
                                         Sums& sums) {
  const T* bias = static_cast<const T*>(p.bias.data) + tile.expert * p.columns();
#pragma unroll
  for (int product = 0; product < kProducts; ++product) {
    const WeightBox box =
        weight_box(is_gated(p.activation), tile.feature_tile, group * kProducts + product);
    float values[2];
    for (int i = 0; i < 2; ++i) {
      const int feature = box.first_feature + feature_in_box() + 8 * i;
      values[i] = feature < p.features ? float(bias[box.half * p.features + feature]) : 0.f;
    }
#pragma unroll
    for (int i = 0; i < kMaxRows / 2; ++i) sums[product][i] += values[i / 2 % 2];
  }
}

// Writes the tile's rows, 16 by 16 features an instruction. Those past `rows` hold stale sums,
// which the store clips.
template <class T, Activation kActivation>
__device__ __forceinline__ void stage(const Sums& sums, int rows, Slot& slot) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  const int lane_row = lane / 16 * 8 + lane % 8;
  const int lane_byte = 16 * ((2 * warp + lane / 8 % 2) ^ (lane % 8));
#pragma unroll
  for (int row = 0; row < kMaxRows; row += 16) {
    if (row % 32 == 0 && row >= rows) break;
#pragma unroll
    for (int product = 0; product < (is_gated(kActivation) ? 1 : kProducts); ++product) {
      const auto value = [&](int i) {
        return activate<kActivation, FastSigmoid>(sums[product][row / 2 + i], sums[1][row / 2 + i]);
      };
      cute::SM90_U16x8_STSM_T::copy(
          pack<T>(value(0), value(1)), pack<T>(value(2), value(3)), pack<T>(value(4), value(5)),
          pack<T>(value(6), value(7)),
          reinterpret_cast<cute::uint128_t&>(slot.out[product][row + lane_row][lane_byte]));
    }
  }
}

// Float32 results do not fit a slot. They go straight to memory, 32 bytes of a row at a time.
__device__ __forceinline__ void store_floats(const GemmParams& p, const Tile& tile, int group,
                                             const Sums& sums) {
  const int first_row = threadIdx.x % 4 * 2;
  const int first_feature =
      weight_box(false, tile.feature_tile, group * kProducts).first_feature + feature_in_box();
  float* out = static_cast<float*>(p.out.data) +
               p.out_row(tile.expert, tile.first_row + first_row) * p.features + first_feature;
  const int rows = tile.rows - first_row, features = p.features - first_feature;
#pragma unroll
  for (int j = 0; j < kMaxRows / 8; ++j, out += int64_t{8} * p.features) {
    if (8 * j >= rows) break;
#pragma unroll
    for (int i = 0; i < 4 * kProducts; ++i) {
      const int row = i % 2, feature = i / 4 * kLine + i / 2 % 2 * 8;
      if (8 * j + row < rows && feature < features)
        out[row * p.features + feature] = sums[i / 4][4 * j + i % 4];
    }
  }
}

template <class T>
__device__ __forceinline__ void finish(const GemmParams& p, Shared& shared, const Tile& tile,
                                       int group, int slot, Sums& sums) {
  if (p.adds_bias(tile.expert)) add_bias<T>(p, tile, group, sums);
  if (p.out.dtype == DType::kFloat32) {
    store_floats(p, tile, group, sums);
  } else {
    with_activation(p.activation, [&](auto activation) {
      stage<T, decltype(activation)::value>(sums, tile.rows, shared.slots[slot]);
    });
  }
  cutlass::arch::fence_view_async_shared();
  shared.staged[slot].arrive();
}

}  // namespace paddle_moe::sm90
