// Bias and activation in registers, then a transposing write into shared memory.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/gemm/sm90/wgmma.cuh"
#include "kernels/quant/rows.cuh"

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

// `first_box` is the math group's: see weight_box().
template <class T, int kSums>
__device__ __forceinline__ void add_bias(const GemmParams& p, int expert, int first_box,
                                         float (&sums)[kProducts][kSums]) {
  const T* bias = static_cast<const T*>(p.bias.data) + expert * p.columns();
#pragma unroll
  for (int product = 0; product < kProducts; ++product) {
    const WeightBox box = weight_box(is_gated(p.activation), 0, first_box + product);
    float values[2];
    for (int i = 0; i < 2; ++i) {
      const int feature = box.first_feature + thread_feature() + 8 * i;
      values[i] = feature < p.features ? float(bias[box.half * p.features + feature]) : 0.f;
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[product][i] += values[i / 2 % 2];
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

// Writes a product's activations to the lines from out[product · stride]. Rows past `rows` hold
// stale sums, which the store clips.
template <class T, int kSums>
__device__ __forceinline__ void stage(Activation activation, const float (&sums)[kProducts][kSums],
                                      int rows, uint8_t (*out)[kLineBytes], int stride) {
  with_activation(activation, [&](auto constant) {
    constexpr Activation kActivation = decltype(constant)::value;
#pragma unroll
    for (int row = 0; row < 2 * kSums; row += 16) {
      if ((row % 32 == 0 || 2 * kSums <= 64) && row >= rows) break;
#pragma unroll
      for (int product = 0; product < (is_gated(kActivation) ? 1 : kProducts); ++product) {
        write_rows<T>(out + product * stride + row, [&](int i) {
          return activate<kActivation, FastMath>(sums[product][row / 2 + i], sums[1][row / 2 + i]);
        });
      }
    }
  });
}

// Sixteen adjacent features of a staged row. `quarter` counts them along the line.
template <class T>
__device__ __forceinline__ LaneValues<T> read_staged(const uint8_t (*lines)[kLineBytes],
                                                     unsigned row, unsigned quarter) {
  const auto* chunks = reinterpret_cast<const uint4*>(lines[row]);
  const uint4 both[] = {chunks[2 * quarter ^ row % 8], chunks[(2 * quarter + 1) ^ row % 8]};
  return reinterpret_cast<const LaneValues<T>&>(both);
}

}  // namespace paddle_moe::sm90
