// What every epilogue does with a consumer's accumulators, decode's too: it adds the bias, applies
// the activation, and stores them to shared memory, transposed so that each row has a line.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/common/fast_math.cuh"
#include "kernels/formats/quantized_rows.cuh"
#include "kernels/formats/sm90.cuh"
#include "kernels/gemm/columns.cuh"

namespace paddle_moe::sm90 {

// An epilogue reads the index anew. All that it derived from threadIdx.x would be computed once,
// and stay in registers through the main loop.
__device__ __forceinline__ unsigned read_thread_index() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// A lane's address when its warp moves 16 rows by its 16 columns between accumulators and lines.
__device__ __forceinline__ cute::uint128_t& lane_chunk(Line* lines, unsigned thread) {
  const unsigned lane = thread % 32, warp = thread / 32 % 4;
  return reinterpret_cast<cute::uint128_t&>(
      lines[lane / 16 * 8 + lane % 8][16 * ((2 * warp + lane / 8 % 2) ^ (lane % 8))]);
}

// Stores value(i) for each of the eight accumulators that a thread has in 16 rows.
template <class T, class Value>
__device__ __forceinline__ void store_16_rows(Line* lines, Value&& value,
                                              unsigned thread = threadIdx.x) {
  cute::SM90_U16x8_STSM_T::copy(pack<T>(value(0), value(1)), pack<T>(value(2), value(3)),
                                pack<T>(value(4), value(5)), pack<T>(value(6), value(7)),
                                lane_chunk(lines, thread));
}

// Stores each box's activations to the lines from out[box · stride]. Rows past `rows` hold stale
// values, which the store to global memory clips.
template <class T, int kAcc>
__device__ __forceinline__ void store_to_shared(const Activation& activation,
                                                const float (&acc)[kConsumerBoxes][kAcc], int rows,
                                                Line* out, int stride,
                                                unsigned thread = threadIdx.x) {
  with_activation<FastMath>(activation, [&](auto function) {
#pragma unroll
    for (int row = 0; row < 2 * kAcc; row += 16) {
      if ((row % 32 == 0 || 2 * kAcc <= 64) && row >= rows) break;
#pragma unroll
      for (int box = 0; box < (function.kGated ? 1 : kConsumerBoxes); ++box) {
        store_16_rows<T>(
            out + box * stride + row,
            [&](int i) { return function.value(acc[box][row / 2 + i], acc[1][row / 2 + i]); },
            thread);
      }
    }
  });
}

// The same for an MMA whose M side is the one that gets the lines: it stores 16 of its N.
template <class T, class Value>
__device__ __forceinline__ void store_16_columns(Line* lines, int column, unsigned thread,
                                                 Value&& value) {
  const unsigned lane = thread % 32, line = thread / 32 % 4 * 16 + lane % 16;
  auto* chunks = reinterpret_cast<cute::uint128_t*>(lines[line]);
  cute::SM90_U32x4_STSM_N::copy(pack<T>(value(0), value(1)), pack<T>(value(2), value(3)),
                                pack<T>(value(4), value(5)), pack<T>(value(6), value(7)),
                                chunks[(column / 8 + lane / 16) ^ lane % 8]);
}

// Reads back 16 adjacent values of a row. `quarter` counts them along the line.
template <class T>
__device__ __forceinline__ LaneValues<T> read_from_shared(const Line* lines, unsigned row,
                                                          unsigned quarter) {
  const auto* chunks = reinterpret_cast<const uint4*>(lines[row]);
  const uint4 both[] = {chunks[2 * quarter ^ row % 8], chunks[(2 * quarter + 1) ^ row % 8]};
  return reinterpret_cast<const LaneValues<T>&>(both);
}

}  // namespace paddle_moe::sm90
