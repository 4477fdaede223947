// The first GEMM's epilogue. Sixteen rows at a time pass through shared memory, so that eight lanes
// get 128 values of a pair's row.
#pragma once

#include "kernels/common/fast_math.cuh"
#include "kernels/common/terms.cuh"
#include "kernels/decode/results.cuh"
#include "kernels/formats/sm80.cuh"

namespace paddle_moe::sm80::decode {

using namespace paddle_moe::decode;

constexpr int kRowLanes = kBoxes * kLine / kLaneValues, kBandRows = kThreads / kRowLanes;
using Band =
    float[kBandRows][kBoxes * kLine + 4];  // The padding spreads the stores over the banks.

__device__ __forceinline__ void store_band(const Accumulators& acc, int index, Band& band) {
  constexpr int kValues = kBandRows / 2;  // of each box
#pragma unroll
  for (int j = 0; j < kMostBatchRows / kBandRows; ++j) {
    if (j != index) continue;
#pragma unroll
    for (int n = 0; n < kConsumerBoxes * kValues; ++n) {
      const int box = n / kValues, i = n % kValues, row = i / 4 * 8 + accumulator_column() + i % 2;
      const int column = (Narrow::first_box() + box) * kLine + accumulator_row() + i / 2 % 2 * 8;
      store_shared(band[row][column], acc[box][j * kValues + i]);
    }
  }
}

template <class Format>
__device__ __forceinline__ void activate(const GemmParams& gemm, const QueuedTask& task,
                                         const Accumulators& acc, Band& band) {
  using T = typename Format::Element;
  // A gated tile has half as many outputs, so half of the lanes write nothing.
  const int gated = gemm.halves() - 1, tile_n = kBoxes * kLine >> gated;
  const int lane_n = threadIdx.x % kRowLanes * kLaneValues, n = lane_n & (tile_n - 1);
  const int column = task.tile * tile_n + n;
  const float* z = band[threadIdx.x / kRowLanes] + (n / kLine * kLine << gated) + n % kLine;
#pragma unroll 1
  for (int first = 0; first < task.rows; first += kBandRows) {
    if (first > 0) __syncthreads();
    store_band(acc, first / kBandRows, band);
    __syncthreads();
    if (first + threadIdx.x / 32 * (32 / kRowLanes) >= task.rows) continue;
    const auto gates = reinterpret_cast<const Pack<float, kLaneValues>&>(z[0]);
    const auto ups = reinterpret_cast<const Pack<float, kLaneValues>&>(z[gated * kLine]);
    LaneValues<T> values;
    auto* words = reinterpret_cast<uint32_t*>(&values);
    with_activation<FastMath>(gemm.activation, [&](auto function) {
#pragma unroll
      for (int i = 0; i < kLaneValues; i += 2) {
        words[i / 2] = pack<T>(function.value(gates.values[i], ups.values[i]),
                               function.value(gates.values[i + 1], ups.values[i + 1]));
      }
    });
    // Columns past the last are stale, and must not reach a quantised row's scale or padding.
#pragma unroll
    for (int i = 0; Format::kQuantizesInput && i < kLaneValues; i += 2) {
      if (column + i >= gemm.shape_n) words[i / 2] = 0;
    }
    const int row = first + threadIdx.x / kRowLanes;
    const int pair = row < task.rows && lane_n < tile_n ? task.pairs[row] : -1;
    write_activations<Format::kQuantizesInput>(gemm, pair, column, values);
  }
}

}  // namespace paddle_moe::sm80::decode
