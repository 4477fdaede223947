// Blocks, and warps within a block, own consecutive runs of pairs. A pair's row is its expert's
// start, plus that expert's pairs in earlier blocks, earlier warps and earlier lanes.
//
// `permute` plans for 4096 experts and mostly has far fewer, so unless per-expert outputs are
// wanted, the work stops at the greatest id present.
#include <cub/block/block_scan.cuh>

#include "kernels/common/warp.cuh"
#include "kernels/routing/plan.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 512;
constexpr int kSharedCounters = 10 * 1024;

struct Run {
  int begin, end;

  __device__ Run part(int index, int parts) const {
    const int64_t size = ceil_div(end - begin, parts);
    return {int(lesser<int64_t>(begin + index * size, end)),
            int(lesser<int64_t>(begin + (index + 1) * size, end))};
  }
};

// Returns one more than the greatest expert that this thread met.
__device__ int count_pairs(const PlanParams& p, Run run, int thread, int threads, int* histogram) {
  int bound = 0;
#pragma unroll 4
  for (int64_t pair = int64_t{run.begin} + thread; pair < run.end; pair += threads) {
    const int expert = p.expert_of(pair);
    if (histogram && expert >= 0) atomicAdd(histogram + expert, 1);
    bound = max(bound, expert + 1);
  }
  return bound;
}

__device__ void clear(int* counters, int size) {
  for (int i = threadIdx.x; i < size; i += kThreads) counters[i] = 0;
  __syncthreads();
}

// Call it once in a kernel.
__device__ int block_max(int value) {
  __shared__ int of_warps[kThreads / 32];
  of_warps[threadIdx.x / 32] = warp_max(value);
  __syncthreads();
  return warp_max(of_warps[threadIdx.x % (kThreads / 32)]);
}

// Scratch holds each block's histogram [blocks,E], then each block's bound on the experts.
__global__ __launch_bounds__(kThreads) void histogram_kernel(const PlanParams p) {
  extern __shared__ int counters[];
  clear(counters, p.experts);
  await_earlier_kernels();
  const Run run = Run{0, p.pairs}.part(blockIdx.x, gridDim.x);
  const int bound = block_max(count_pairs(p, run, threadIdx.x, kThreads, counters));
  if (threadIdx.x == 0) p.scratch[gridDim.x * p.experts + blockIdx.x] = bound;
  for (int e = threadIdx.x; e < p.experts; e += kThreads) {
    p.scratch[blockIdx.x * p.experts + e] = counters[e];
  }
}

// An expert's pairs in all blocks, and in those before this one. `parts` adjacent lanes share the
// work.
__device__ int2 sum_histograms(const PlanParams& p, int expert, bool exists, int parts) {
  int all = 0, earlier = 0;
#pragma unroll 16
  for (int block = threadIdx.x % parts; exists && block < gridDim.x; block += parts) {
    const int count = p.scratch[block * p.experts + expert];
    all += count;
    earlier += block < blockIdx.x ? count : 0;
  }
  for (int step = 1; step < parts; step *= 2) {
    all += __shfl_xor_sync(kWholeWarp, all, step);
    earlier += __shfl_xor_sync(kWholeWarp, earlier, step);
  }
  return {all, earlier};
}

// Turns each warp's count of an expert, in counters [warps,experts], into its first position.
__device__ void counts_to_positions(const PlanParams& p, int* counters, int warps, int experts) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  const int parts = experts <= kThreads / 4 ? 4 : (experts <= kThreads / 2 ? 2 : 1);
  int rows_so_far = 0;
  for (int first = 0; first < experts; first += kThreads) {
    const int e = first + threadIdx.x / parts;
    const bool owner = e < experts && threadIdx.x % parts == 0;
    int2 count = {0, 0};
    if (gridDim.x > 1) {
      count = sum_histograms(p, e, e < experts, parts);
    } else if (owner) {
      for (int w = 0; w < warps; ++w) count.x += counters[w * experts + e];
    }
    int start, rows;
    Scan(scan_storage).ExclusiveSum(owner ? count.x : 0, start, rows);
    if (owner) {
      int position = p.record_expert(e, rows_so_far + start, count.x, blockIdx.x == 0) + count.y;
#pragma unroll 4
      for (int w = 0; w < warps; ++w) {
        const int in_warp = counters[w * experts + e];
        counters[w * experts + e] = position;
        position += in_warp;
      }
    }
    rows_so_far += rows;
    __syncthreads();
  }
}

__global__ __launch_bounds__(kThreads, 1) void place_kernel(const PlanParams p,
                                                            const int shared_counters) {
  extern __shared__ int counters[];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Run block_run = Run{0, p.pairs}.part(blockIdx.x, gridDim.x);
  clear(counters, shared_counters);
  await_earlier_kernels();
  if (p.tile_counters && blockIdx.x == 0 && threadIdx.x < kTileCounters)
    p.tile_counters[threadIdx.x] = 0;

  int experts = p.experts;
  if (!p.counts) {
    const int* bounds = p.scratch + gridDim.x * p.experts;
    int bound = count_pairs(p, block_run, threadIdx.x, kThreads, nullptr);  // also warms the cache
    if (gridDim.x > 1 && threadIdx.x < gridDim.x) bound = max(bound, bounds[threadIdx.x]);
    experts = max(1, block_max(bound));
  }
  // Only the first `warps` warps own pairs: each needs a counter for every expert.
  const int warps = min(kThreads / 32, shared_counters / experts);
  const Run run = block_run.part(warp, warps);
  int* next_position = counters + warp * experts;
  count_pairs(p, run, lane, 32, next_position);
  __syncthreads();
  counts_to_positions(p, counters, warps, experts);

  for (int64_t first = run.begin; first < run.end; first += 32) {
    const int64_t pair = first + lane;
    const int expert = pair < run.end ? p.expert_of(pair) : -1;
    const unsigned same_expert = __match_any_sync(kWholeWarp, expert);
    const int earlier_lanes = __popc(same_expert & ((1u << lane) - 1));
    const int position = expert < 0 ? -1 : next_position[expert] + earlier_lanes;
    __syncwarp();
    if (expert >= 0 && same_expert >> lane == 1) next_position[expert] = position + 1;
    __syncwarp();
    if (pair < run.end) p.record_pair(pair, position);
  }
}

}  // namespace

Status run(const PlanParams& params, const Gpu& gpu) {
  const dim3 blocks(params.blocks());
  if (blocks.x > 1) {
    const Grid grid{blocks, kThreads, params.experts * sizeof(int)};
    const Status status = launch("plan", histogram_kernel, grid, gpu, params);
    if (!status.ok()) return status;
  }
  const int useful_warps = std::clamp(ceil_div(params.pairs, 32), 1, kThreads / 32);
  const int counters = std::min(kSharedCounters, useful_warps * params.experts);
  return launch("plan", place_kernel, {blocks, kThreads, counters * sizeof(int)}, gpu, params,
                counters);
}

}  // namespace paddle_moe
