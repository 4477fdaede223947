// Where a task's results go: the first GEMM's activations, and the second GEMM's float32 parts.
#pragma once

#include "kernels/arch/accumulators.cuh"
#include "kernels/decode/memory.cuh"
#include "kernels/decode/signals.cuh"
#include "kernels/formats/quantized_rows.cuh"

namespace paddle_moe::decode {

// The whole warp calls this. Eight lanes have 128 values of a pair's row. A negative pair is none.
template <bool kQuantizes, class T>
__device__ __forceinline__ void write_activations(const GemmParams& gemm, int pair, int column,
                                                  const LaneValues<T>& values) {
  if constexpr (kQuantizes) {
    quantize_block(values, gemm.quantized_out.is_ue8m0)
        .write(gemm.quantized_out, pair, column, gemm.shape_n);
  } else if (pair >= 0) {
    auto* out = reinterpret_cast<Pack<T, 8>*>(static_cast<T*>(gemm.out.data) + pair * gemm.shape_n +
                                              column);
    if (column < gemm.shape_n) out[0] = values.eights[0];
    if (column + 8 < gemm.shape_n) out[1] = values.eights[1];
  }
}

__device__ __forceinline__ void write_part(float* part, float value) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(part), "r"(never_zero(value)));
}

__device__ __forceinline__ void write_parts(const ExpertsParams& p, const QueuedTask& task,
                                            int first_box, const Accumulators& acc) {
  const int splits = p.partitions[task.stack].splits[1],
            first_n = first_box * kLine + accumulator_row();
  const int first_part = p.stacks[task.stack].first_part + task.split, rows = task.rows;
#pragma unroll
  for (int j = 0; j < kMostBatchRows / 8; ++j) {
    if (8 * j >= rows) break;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = 8 * j + accumulator_column() + i;
      if (row >= rows) continue;
      float* part = p.parts + int64_t{first_part + task.pairs[row] * splits} * p.hidden + first_n;
#pragma unroll
      for (int n = 0; n < 2 * kConsumerBoxes; ++n) {
        const int offset = n / 2 * kLine + n % 2 * 8;
        const float value = acc[n / 2][4 * j + n % 2 * 2 + i];
        if (first_n + offset < p.hidden) write_part(part + offset, value);
      }
    }
  }
}

}  // namespace paddle_moe::decode
