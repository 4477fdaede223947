// Blocks, and warps within a block, own consecutive runs of pairs. A pair's row is its expert's
// start, plus that expert's pairs in earlier blocks, earlier warps and earlier lanes.
#include <cub/block/block_scan.cuh>

#include "kernels/common/dtype.cuh"
#include "kernels/common/l2.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/routing/plan.h"

namespace paddle_moe {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = 32 * kWarps;
constexpr int kSharedCounters = 10 * 1024;

using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct Run {
  int begin, end;

  __device__ Run part(int index, int parts) const {
    const int64_t size = ceil_div(end - begin, parts);
    return {int(lesser<int64_t>(begin + index * size, end)),
            int(lesser<int64_t>(begin + (index + 1) * size, end))};
  }
};

__device__ void count_pairs(const PlanParams& p, Run run, int thread, int threads, int* histogram) {
#pragma unroll 4
  for (int64_t pair = int64_t{run.begin} + thread; pair < run.end; pair += threads) {
    const int expert = p.expert_of(pair);
    if (expert >= 0) atomicAdd(histogram + expert, 1);
  }
}

// Adds each pair to its expert's entry of `counts` [2,E]: in the first row if it is before `split`.
__device__ void count_all_pairs(const PlanParams& p, int split, int* counts) {
  constexpr int kInFlight = 16;
  for (int first = threadIdx.x; first < p.pairs; first += kInFlight * kThreads) {
    int64_t ids[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      ids[i] = p.expert_ids[min(first + i * kThreads, p.pairs - 1)];
#pragma unroll
    for (int i = 0, pair = first; i < kInFlight; ++i, pair += kThreads) {
      if (pair < p.pairs && p.is_expert(ids[i]))
        atomicAdd(counts + (pair >= split) * p.experts + ids[i], 1);
    }
  }
}

__device__ void clear(int* counters, int size) {
  for (int i = threadIdx.x; i < size; i += kThreads) counters[i] = 0;
  __syncthreads();
}

__device__ int greatest_expert(const PlanParams& p, Run run) {
  __shared__ int of_warps[kWarps];
  int greatest = 0;
  for (int64_t pair = int64_t{run.begin} + threadIdx.x; pair < run.end; pair += kThreads) {
    greatest = max(greatest, p.expert_of(pair));
  }
  of_warps[threadIdx.x / 32] = warp_max(greatest);
  __syncthreads();
  return warp_max(of_warps[threadIdx.x % kWarps]);
}

// Writes each block's histogram to the scratch.
__global__ __launch_bounds__(kThreads) void histogram_kernel(const PlanParams p) {
  extern __shared__ int counters[];
  clear(counters, p.experts);
  await_earlier_kernels();
  const Run run = Run{0, p.pairs}.part(blockIdx.x, gridDim.x);
  count_pairs(p, run, threadIdx.x, kThreads, counters);
  __syncthreads();
  for (int e = threadIdx.x; e < p.experts; e += kThreads) {
    p.scratch[blockIdx.x * p.experts + e] = counters[e];
  }
}

// An expert's pairs in all blocks, and in those before this one. `parts` adjacent lanes share the
// work.
__device__ int2 sum_histograms(const PlanParams& p, int expert, bool exists, int parts) {
  constexpr int kBatch = 16;  // loads in flight
  int all = 0, earlier = 0;
  for (int first = threadIdx.x % parts; exists && first < gridDim.x; first += kBatch * parts) {
    int counts[kBatch];
    for (int i = 0; i < kBatch; ++i) {
      const int block = first + i * parts;
      counts[i] = block < gridDim.x ? p.scratch[block * p.experts + expert] : 0;
    }
    for (int i = 0; i < kBatch; ++i) {
      all += counts[i];
      earlier += first + i * parts < blockIdx.x ? counts[i] : 0;
    }
  }
  for (int step = 1; step < parts; step *= 2) {
    all += __shfl_xor_sync(kWholeWarp, all, step);
    earlier += __shfl_xor_sync(kWholeWarp, earlier, step);
  }
  return {all, earlier};
}

// Where a block learns of the other blocks' pairs.
enum class Others { kNone, kCounted, kInHistograms };

// A block's counting sort of its run. Only its first `warps` warps own pairs, because each needs a
// counter for every expert.
struct BlockSort {
  const PlanParams& p;
  int* counters;  // [warps,experts], cleared
  int experts, warps;
  Run run;  // this warp's

  __device__ BlockSort(const PlanParams& p, Run block_run, int experts, int* counters, int size)
      : p(p),
        counters(counters),
        experts(experts),
        warps(min(kWarps, size / experts)),
        run(block_run.part(threadIdx.x / 32, warps)) {
    count_pairs(p, run, threadIdx.x % 32, 32, mine());
    __syncthreads();
  }

  __device__ int* mine() const { return counters + threadIdx.x / 32 * experts; }

  // Replaces each warp's count of an expert with the position of the warp's first pair of it, and
  // returns the sum of the counts. first_position(expert, start, count) says where an expert
  // begins. `start` and `count` include the `others`, whose counts may lie in `counted`.
  template <class FirstPosition>
  __device__ int scan(Others others, const int* counted, FirstPosition&& first_position) const {
    __shared__ Scan::TempStorage scan_storage;
    const int parts = experts <= kThreads / 4 ? 4 : (experts <= kThreads / 2 ? 2 : 1);
    int rows_so_far = 0;
    for (int first = 0; first < experts; first += kThreads) {
      const int e = first + threadIdx.x / parts;
      const bool owner = e < experts && threadIdx.x % parts == 0;
      int in_warps[kWarps];
      int2 count = {0, 0};
      for (int w = 0; w < kWarps; count.x += in_warps[w++])
        in_warps[w] = owner && w < warps ? counters[w * experts + e] : 0;
      if (others == Others::kInHistograms) count = sum_histograms(p, e, e < experts, parts);
      if (others == Others::kCounted && owner)
        count = {counted[e] + counted[experts + e], counted[e]};
      int start, rows;
      Scan(scan_storage).ExclusiveSum(owner ? count.x : 0, start, rows);
      if (owner) {
        int position = first_position(e, rows_so_far + start, count.x) + count.y;
        for (int w = 0; w < kWarps; position += in_warps[w++]) {
          if (w < warps) counters[w * experts + e] = position;
        }
      }
      rows_so_far += rows;
      __syncthreads();
    }
    return rows_so_far;
  }

  // Calls record(pair, its position or −1).
  template <class Record>
  __device__ void place(Record&& record) const {
    const int lane = threadIdx.x % 32;
    int* next_position = mine();
    for (int64_t first = run.begin; first < run.end; first += 32) {
      const int64_t pair = first + lane;
      const int expert = pair < run.end ? p.expert_of(pair) : -1;
      const unsigned same_expert = __match_any_sync(kWholeWarp, expert);
      const int earlier_lanes = __popc(same_expert & ((1u << lane) - 1));
      const int position = expert < 0 ? -1 : next_position[expert] + earlier_lanes;
      __syncwarp();
      if (expert >= 0 && same_expert >> lane == 1) next_position[expert] = position + 1;
      __syncwarp();
      if (pair < run.end) record(pair, position);
    }
  }
};

__global__ __launch_bounds__(kThreads, 1) void place_kernel(const PlanParams p, const int size,
                                                            const Others others) {
  extern __shared__ int counters[];
  clear(counters, size + (others == Others::kCounted ? 2 * p.experts : 0));
  // After a histogram launch the ids are ready, because that has waited for them.
  if (others != Others::kInHistograms) await_earlier_kernels();
  let_next_kernel_start();
  const Run run = Run{0, p.pairs}.part(blockIdx.x, gridDim.x);
  if (others == Others::kCounted) count_all_pairs(p, run.begin, counters + size);
  const BlockSort sort(p, run, p.experts, counters, size);
  await_earlier_kernels();
  if (p.tile_counters && blockIdx.x == 0 && threadIdx.x < kTileCounters)
    p.tile_counters[threadIdx.x] = 0;
  sort.scan(others, counters + size, [&](int expert, int start, int count) {
    return p.record_expert(expert, start, count, blockIdx.x == 0);
  });
  sort.place([&](int pair, int position) {
    p.record_pair(pair, position);
    if (position >= 0 && p.row_weights) p.row_weights[position] = load(p.weights, pair);
  });
}

// The same as BlockSort in a fraction of the instructions, if the block has a thread for each pair
// and for each expert that they name. Otherwise it returns false, and leaves the counters clear.
__device__ bool sort_short_run(const PlanParams& p, const SortedRuns& runs, Run run,
                               int* counters) {
  const int pairs = run.end - run.begin, experts = min(p.experts, kThreads);
  if (pairs > kThreads) return false;
  const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32;
  const int expert = thread < pairs ? p.expert_of(run.begin + thread) : -1;
  const unsigned same_expert = __match_any_sync(kWholeWarp, expert);
  const bool counts = expert >= 0 && expert < experts && same_expert >> lane == 1;
  if (counts) counters[warp * experts + expert] = __popc(same_expert);
  if (__syncthreads_or(expert >= experts)) {
    clear(counters, ceil_div(pairs, 32) * experts);
    return false;
  }
  int rank = __popc(same_expert & ((1u << lane) - 1)), count = 0, start, total;
#pragma unroll
  for (int w = 0; w < kWarps; ++w) {
    if (expert >= 0 && w < warp) rank += counters[w * experts + expert];
    if (thread < experts && 32 * w < pairs) count += counters[w * experts + thread];
  }
  if (thread < pairs) runs.ranks[run.begin + thread] = expert < 0 ? -1 : rank;
  __shared__ Scan::TempStorage scan_storage;
  Scan(scan_storage).ExclusiveSum(count, start, total);
  if (start < total) runs.below[thread * kRuns + blockIdx.x] = start;
  if (total == 0 ? thread == 0 : count > 0 && start + count == total)
    runs.experts[blockIdx.x] = total == 0 ? 0 : thread + 1, runs.totals[blockIdx.x] = total;
  return true;
}

__global__ __launch_bounds__(kThreads, 1) void runs_kernel(const PlanParams p,
                                                           const SortedRuns runs, const int size,
                                                           const Bytes read_next) {
  extern __shared__ int counters[];
  const Run run = Run{0, p.pairs}.part(blockIdx.x, kRuns);
  if (threadIdx.x * 16 < run.end - run.begin) prefetch(p.expert_ids, run.begin + threadIdx.x * 16);
  prefetch(read_next);
  clear(counters, size);
  await_earlier_kernels();
  if (sort_short_run(p, runs, run, counters)) return;
  // `permute` plans for 4096 experts, and mostly has far fewer.
  const int experts = p.experts <= kThreads ? p.experts : greatest_expert(p, run) + 1;
  const BlockSort sort(p, run, experts, counters, size);
  const int total = sort.scan(Others::kNone, nullptr, [&](int expert, int start, int) {
    runs.below[expert * kRuns + blockIdx.x] = start;
    return 0;
  });
  if (threadIdx.x == 0) runs.experts[blockIdx.x] = experts, runs.totals[blockIdx.x] = total;
  sort.place([&](int pair, int rank) { runs.ranks[pair] = rank; });
}

int counters_for(const PlanParams& p) {
  return std::min(kSharedCounters, std::clamp(ceil_div(p.pairs, 32), 1, kWarps) * p.experts);
}

}  // namespace

Status run(const PlanParams& params, const Gpu& gpu) {
  const int size = counters_for(params);
  const auto place = [&](int blocks, int words, Others others) {
    const Grid grid{dim3(blocks), kThreads, words * sizeof(int)};
    return launch("plan", place_kernel, grid, gpu, params, size, others);
  };
  if (params.blocks() == 1) return place(1, size, Others::kNone);
  // With few pairs, every block counts them all sooner than another launch would.
  constexpr int kMostCountedPairs = 12 * 1024, kMostCountedExperts = 512;
  if (params.pairs <= kMostCountedPairs && params.experts <= kMostCountedExperts)
    return place(ceil_div(params.pairs, kThreads), size + 2 * params.experts, Others::kCounted);
  const Grid grid{dim3(params.blocks()), kThreads, params.experts * sizeof(int)};
  const Status status = launch("plan", histogram_kernel, grid, gpu, params);
  return status.ok() ? place(params.blocks(), size, Others::kInHistograms) : status;
}

Status sort_runs(const PlanParams& params, Bytes read_next, const Gpu& gpu) {
  const int size = counters_for(params);
  return launch("plan", runs_kernel, {dim3(kRuns), kThreads, size * sizeof(int)}, gpu, params,
                SortedRuns(params), size, read_next);
}

}  // namespace paddle_moe
