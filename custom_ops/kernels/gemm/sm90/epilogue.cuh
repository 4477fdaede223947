// Bias and activation in registers, then a transposing write into shared memory.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/arch/sm90/wgmma.cuh"
#include "kernels/formats/fp8/rows.cuh"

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
template <class T, int kAcc>
__device__ __forceinline__ void add_bias(const GemmParams& p, int expert, int first_box,
                                         float (&acc)[kConsumerBoxes][kAcc]) {
  const T* bias = static_cast<const T*>(p.bias.data) + expert * p.columns();
#pragma unroll
  for (int product = 0; product < kConsumerBoxes; ++product) {
    const WeightBox box = weight_box(is_gated(p.activation), 0, first_box + product);
    float values[2];
    for (int i = 0; i < 2; ++i) {
      const int n = box.first_n + accumulator_row() + 8 * i;
      values[i] = n < p.shape_n ? float(bias[box.half * p.shape_n + n]) : 0.f;
    }
#pragma unroll
    for (int i = 0; i < kAcc; ++i) acc[product][i] += values[i / 2 % 2];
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
template <class T, int kAcc>
__device__ __forceinline__ void store_to_shared(Activation activation,
                                                const float (&acc)[kConsumerBoxes][kAcc], int rows,
                                                uint8_t (*out)[kLineBytes], int stride) {
  with_activation(activation, [&](auto constant) {
    constexpr Activation kActivation = decltype(constant)::value;
#pragma unroll
    for (int row = 0; row < 2 * kAcc; row += 16) {
      if ((row % 32 == 0 || 2 * kAcc <= 64) && row >= rows) break;
#pragma unroll
      for (int product = 0; product < (is_gated(kActivation) ? 1 : kConsumerBoxes); ++product) {
        write_rows<T>(out + product * stride + row, [&](int i) {
          return activate<kActivation, FastMath>(acc[product][row / 2 + i], acc[1][row / 2 + i]);
        });
      }
    }
  });
}

// Sixteen adjacent features of a staged row. `quarter` counts them along the line.
template <class T>
__device__ __forceinline__ LaneValues<T> read_from_shared(const uint8_t (*lines)[kLineBytes],
                                                          unsigned row, unsigned quarter) {
  const auto* chunks = reinterpret_cast<const uint4*>(lines[row]);
  const uint4 both[] = {chunks[2 * quarter ^ row % 8], chunks[(2 * quarter + 1) ^ row % 8]};
  return reinterpret_cast<const LaneValues<T>&>(both);
}

}  // namespace paddle_moe::sm90
