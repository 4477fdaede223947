// Blocks, and warps within a block, own consecutive runs of pairs. A pair's row is its expert's
// start, plus that expert's pairs in earlier blocks, earlier warps and earlier lanes.
#include <cub/block/block_scan.cuh>

#include "kernels/common/launch.cuh"
#include "kernels/routing/plan.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 512;
constexpr int kSharedCounters = 10 * 1024;

struct Run {
  int64_t begin, end;

  __device__ Run part(int index, int parts) const {
    const int64_t size = ceil_div(end - begin, parts);
    return {lesser(begin + index * size, end), lesser(begin + (index + 1) * size, end)};
  }
};

__device__ void count_pairs(const PlanParams& p, Run run, int thread, int threads, int* histogram) {
#pragma unroll 4
  for (int64_t pair = run.begin + thread; pair < run.end; pair += threads) {
    const int expert = p.expert_of(pair);
    if (expert >= 0) atomicAdd(histogram + expert, 1);
  }
}

__device__ void clear(int* counters, int size) {
  for (int i = threadIdx.x; i < size; i += kThreads) counters[i] = 0;
  __syncthreads();
}

__global__ __launch_bounds__(kThreads) void histogram_kernel(const PlanParams p) {
  extern __shared__ int counters[];
  clear(counters, p.experts);
  await_earlier_kernels();
  count_pairs(p, Run{0, p.pairs}.part(blockIdx.x, gridDim.x), threadIdx.x, kThreads, counters);
  __syncthreads();
  for (int e = threadIdx.x; e < p.experts; e += kThreads) {
    p.scratch[blockIdx.x * p.experts + e] = counters[e];
  }
}

// Turns each warp's count of an expert into the row of its first such pair.
__device__ void counts_to_rows(const PlanParams& p, int* counters, int warps) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  int rows_so_far = 0;
  for (int first = 0; first < p.experts; first += kThreads) {
    const int e = first + threadIdx.x;
    int count = 0, in_earlier_blocks = 0;
    if (e < p.experts && gridDim.x == 1) {
      for (int w = 0; w < warps; ++w) count += counters[w * p.experts + e];
    } else if (e < p.experts) {
#pragma unroll 16
      for (int block = 0; block < gridDim.x; ++block) {
        if (block == blockIdx.x) in_earlier_blocks = count;
        count += p.scratch[block * p.experts + e];
      }
    }
    int start, rows;
    Scan(scan_storage).ExclusiveSum(count, start, rows);
    start += rows_so_far;
    rows_so_far += rows;
    if (e < p.experts) {
      if (blockIdx.x == 0) p.starts[e] = start, p.counts[e] = count;
      int row = start + in_earlier_blocks;
      for (int w = 0; w < warps; ++w) {
        const int in_warp = counters[w * p.experts + e];
        counters[w * p.experts + e] = row;
        row += in_warp;
      }
    }
    __syncthreads();
  }
}

// Only the first `warps` warps own pairs: each needs a counter for every expert.
__global__ __launch_bounds__(kThreads, 1) void place_kernel(const PlanParams p, const int warps) {
  extern __shared__ int counters[];  // [warps,E]
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Run run = Run{0, p.pairs}.part(blockIdx.x, gridDim.x).part(warp, warps);
  int* next_row = counters + warp * p.experts;

  clear(counters, warps * p.experts);
  await_earlier_kernels();
  if (blockIdx.x == 0 && threadIdx.x < kTileCounters) p.tile_counters[threadIdx.x] = 0;
  count_pairs(p, run, lane, 32, next_row);
  __syncthreads();
  counts_to_rows(p, counters, warps);

  for (int64_t first = run.begin; first < run.end; first += 32) {
    const int64_t pair = first + lane;
    const int expert = pair < run.end ? p.expert_of(pair) : -1;
    const unsigned same_expert = __match_any_sync(kWholeWarp, expert);
    const int row = expert < 0 ? -1 : next_row[expert] + __popc(same_expert & ((1u << lane) - 1));
    __syncwarp();
    if (row >= 0 && same_expert >> lane == 1) next_row[expert] = row + 1;
    __syncwarp();
    if (row >= 0) p.row_tokens[row] = static_cast<int>(pair) / p.top_k;
    if (pair < run.end) p.token_rows[pair] = row;
  }
}

}  // namespace

Status run(const PlanParams& params, const Gpu& gpu) {
  const dim3 blocks(plan_blocks(params.pairs));
  const size_t histogram_bytes = params.experts * sizeof(int);
  if (blocks.x > 1) {
    const Grid grid{blocks, kThreads, histogram_bytes};
    const Status status = launch("plan", histogram_kernel, grid, gpu, params);
    if (!status.ok()) return status;
  }
  const int warps =
      std::min({kThreads / 32, kSharedCounters / params.experts, ceil_div(params.pairs, 32)});
  const Grid grid{blocks, kThreads, warps * histogram_bytes};
  return launch("plan", place_kernel, grid, gpu, params, warps);
}

}  // namespace paddle_moe
