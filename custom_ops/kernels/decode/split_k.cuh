// Split-K in the first GEMM: the last split adds up the others' results. kThreads threads have a
// task's accumulators.
#pragma once

#include "kernels/arch/accumulators.cuh"
#include "kernels/decode/memory.cuh"
#include "kernels/decode/signals.cuh"

namespace paddle_moe::decode {

// Calls f(the first split's results, the stride between splits, i) for each row that the thread
// has. The row's accumulators are i and i + 2 of each box.
template <int kThreads, class F>
__device__ __forceinline__ void for_each_row(const ExpertsParams& p, const QueuedTask& task,
                                             F&& f) {
  constexpr int kTileQuads = kThreads / 4;
  const Partition& partition = p.partitions[task.stack];
  const int width = partition.tiles[0] * kTileQuads;
  uint4* mine = p.stacks[task.stack].split_results + task.tile * kTileQuads + threadIdx.x / 4;
#pragma unroll
  for (int n = 0; n < kMostSplitRows / 4; ++n) {
    const int row = n / 2 * 8 + accumulator_column() + n % 2;
    if (row < task.rows)
      f(mine + task.pairs[row] * (partition.splits[0] - 1) * width, width, n / 2 * 4 + n % 2);
  }
}

template <int kThreads>
__device__ __forceinline__ void write_split(const ExpertsParams& p, const QueuedTask& task,
                                            const Accumulators& acc) {
  for_each_row<kThreads>(p, task, [&](uint4* first, int stride, int i) {
    asm volatile(
        "st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(first + task.split * stride),
        "r"(never_zero(acc[0][i])), "r"(never_zero(acc[0][i + 2])), "r"(never_zero(acc[1][i])),
        "r"(never_zero(acc[1][i + 2])));
  });
}

template <int kThreads>
__device__ __forceinline__ void add_earlier_splits(const ExpertsParams& p, const QueuedTask& task,
                                                   Accumulators& acc) {
  for_each_row<kThreads>(p, task, [&](const uint4* first, int stride, int i) {
    int splits[kMostFirstSplits - 1];
#pragma unroll
    for (int split = 0; split < kMostFirstSplits - 1; ++split)
      splits[split] = split < task.split ? split : -1;
    float values[kMostFirstSplits - 1][4];
    read_once_written(first, splits, stride * sizeof(uint4), values);
#pragma unroll
    for (const auto& four : values) {
      for (int j = 0; j < 4; ++j) acc[j / 2][i + j % 2 * 2] += four[j];
    }
  });
  __syncwarp();
}

}  // namespace paddle_moe::decode
