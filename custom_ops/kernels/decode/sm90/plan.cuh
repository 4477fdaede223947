// A block's own plan: each pair's expert, and the list of batches.
#pragma once

#include <cub/block/block_scan.cuh>

#include "kernels/decode/sm90/pipeline.cuh"

namespace paddle_moe::sm90::decode {

__device__ __forceinline__ int expert_of(const ExpertsParams& p, int pair) {
  const int64_t id = p.expert_ids[min(pair, Memory::pairs(p) - 1)];
  return pair < Memory::pairs(p) && id >= 0 && id < p.experts ? id : -1;
}

// Whether no expert can have two batches, and a warp has a lane for each pair.
__device__ __forceinline__ bool has_few_pairs(const ExpertsParams& p) {
  return Memory::pairs(p) <= min(p.batch_rows, 32);
}

// The producer's warp calls this. The others see the result once it has announced a task.
__device__ __forceinline__ void plan_few_pairs(const ExpertsParams& p, const Memory& memory) {
  const int lane = threadIdx.x % 32, expert = expert_of(p, lane);
  const unsigned earlier = (1u << lane) - 1, same = __match_any_sync(kWholeWarp, expert);
  const bool is_first = expert >= 0 && !(same & earlier);
  const unsigned firsts = __ballot_sync(kWholeWarp, is_first);
  if (lane < Memory::pairs(p)) memory.experts[lane] = expert;
  if (is_first)
    memory.batches[__popc(firsts & earlier)] = {int16_t(expert), 0, int16_t(__popc(same))};
  if (lane == 0) memory.shared.routed_batches = __popc(firsts);
  __syncwarp();
}

// The whole block calls this. `counts` [E] lies in the stages, and is zero.
template <int kThreads>
__device__ __forceinline__ void plan_pairs(const ExpertsParams& p, const Memory& memory,
                                           int* counts) {
  constexpr int kInFlight = 4;
  for (int first = threadIdx.x; first < Memory::pairs(p); first += kInFlight * kThreads) {
    int experts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) experts[i] = expert_of(p, first + i * kThreads);
#pragma unroll
    for (int i = 0, pair = first; i < kInFlight; ++i, pair += kThreads) {
      if (pair < Memory::pairs(p)) memory.experts[pair] = experts[i];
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
  cutlass::arch::fence_view_async_shared();  // TMA fills the stages next.
  __syncthreads();
}

}  // namespace paddle_moe::sm90::decode
