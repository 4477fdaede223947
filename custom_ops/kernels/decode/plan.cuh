// A block's own plan: each pair's expert, the list of batches, and the pairs of a task.
#pragma once

#include <cub/block/block_scan.cuh>

#include "kernels/common/dtype.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/decode/memory.cuh"

namespace paddle_moe::decode {

__device__ __forceinline__ int expert_of(const ExpertsParams& p, int pair) {
  const int64_t id = p.expert_ids[min(pair, p.pairs() - 1)];
  return pair < p.pairs() && id >= 0 && id < p.experts ? id : -1;
}

// Whether no expert can have two batches, and a warp has a lane for each pair.
__device__ __forceinline__ bool has_few_pairs(const ExpertsParams& p) {
  return p.pairs() <= min(p.batch_rows, 32);
}

// The warp that claims tasks calls this. The others see the result once it has announced a task.
template <class Memory>
__device__ __forceinline__ void plan_few_pairs(const ExpertsParams& p, const Memory& memory) {
  const int lane = threadIdx.x % 32, expert = expert_of(p, lane);
  const unsigned earlier = (1u << lane) - 1, same = __match_any_sync(kWholeWarp, expert);
  const bool is_first = expert >= 0 && !(same & earlier);
  const unsigned firsts = __ballot_sync(kWholeWarp, is_first);
  if (lane < p.pairs()) memory.experts[lane] = expert;
  if (is_first)
    memory.batches[__popc(firsts & earlier)] = {int16_t(expert), 0, int16_t(__popc(same))};
  if (lane == 0) memory.shared.routed_batches = __popc(firsts);
  __syncwarp();
}

// The whole block calls this. `counts` [E] lies in the stages, and is zero. The caller must
// synchronise the block afterwards.
template <int kThreads, class Memory>
__device__ __forceinline__ void plan_pairs(const ExpertsParams& p, const Memory& memory,
                                           int* counts) {
  constexpr int kInFlight = 4;
  for (int first = threadIdx.x; first < p.pairs(); first += kInFlight * kThreads) {
    int experts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) experts[i] = expert_of(p, first + i * kThreads);
#pragma unroll
    for (int i = 0, pair = first; i < kInFlight; ++i, pair += kThreads) {
      if (pair < p.pairs()) memory.experts[pair] = experts[i];
      if (experts[i] >= 0) atomicAdd(counts + experts[i], 1);
    }
  }
  __syncthreads();
  const int share = ceil_div(p.experts, kThreads);
  const int begin = threadIdx.x * share, end = min(begin + share, p.experts);
  int mine = 0, next;
#pragma unroll 1
  for (int e = begin; e < end; ++e) mine += quotient(counts[e] + p.batch_rows - 1, p.batch_rows);
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  Scan(*reinterpret_cast<typename Scan::TempStorage*>(counts + kMaxExperts))
      .ExclusiveSum(mine, next);
#pragma unroll 1
  for (int e = begin; e < end; ++e) {
    for (int index = 0, count = counts[e]; index * p.batch_rows < count; ++index) {
      memory.batches[next++] = {int16_t(e), int16_t(index), int16_t(count)};
    }
  }
  if (threadIdx.x == kThreads - 1) memory.shared.routed_batches = next;
}

// A warp looks through all pairs for the task's. Each lane takes a run of them.
template <class Memory>
__device__ __forceinline__ void find_pairs(const ExpertsParams& p, const Memory& memory,
                                           const Task& task, QueuedTask& queued) {
  static_assert(kMostPairs <= 32 * 64);
  const int lane = threadIdx.x % 32, choices = p.stacks[task.stack].choices;
  const int pairs = p.tokens * choices, run = (pairs + 255u) / 256 * 8, first = lane * run;
  const int size = max(min(pairs - first, run), 0);
  uint64_t found = 0;
#pragma unroll 1
  for (int i = 0; i < size; i += 8) {
    const auto experts = *reinterpret_cast<const Pack<int16_t, 8>*>(memory.experts + first + i);
    unsigned eight = task.stack == kSharedStack ? 255 : 0;
#pragma unroll
    for (int j = 0; j < 8; ++j) eight |= (experts.values[j] == task.expert) << j;
    found |= uint64_t{eight & (1u << min(size - i, 8)) - 1} << i;
  }
  const int end = warp_running_sum(__popcll(found));
#pragma unroll 1
  for (int row = end - __popcll(found) - task.first_row; found; ++row, found &= found - 1) {
    if (row < 0 || row >= task.rows) continue;
    const int pair = first + __ffsll(found) - 1;
    queued.pairs[row] = pair;
    queued.sources[row] = task.gemm ? pair : quotient(pair, choices);
  }
}

}  // namespace paddle_moe::decode
