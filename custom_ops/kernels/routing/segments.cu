// Every block scans the counts for itself, which is quicker than waiting for one to do it.
#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "kernels/common/dtype.cuh"
#include "kernels/common/l2.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/routing/segments.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 512;

// Writes the running sum of count(e) to `ends`, in shared memory.
template <class Count>
__device__ void scan_counts(int experts, Count&& count, int64_t* ends) {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  for (int first = 0; first < experts; first += kThreads) {
    const int e = first + threadIdx.x;
    int64_t end;
    Scan(scan_storage).InclusiveSum(e < experts ? count(e) : 0, end);
    if (e < experts) ends[e] = end + (first == 0 ? 0 : ends[first - 1]);
    __syncthreads();
  }
}

__global__ __launch_bounds__(kThreads) void segments_kernel(const SegmentParams p) {
  extern __shared__ int64_t ends[];
  await_earlier_kernels();
  scan_counts(p.experts, [&](int e) { return p.bounded_count(e); }, ends);
  const int64_t used_rows = ends[p.experts - 1];
  const bool valid = used_rows <= p.rows;

  if (blockIdx.x == 0) {
    if (threadIdx.x == 0) *p.tile_counter = 0;
    for (int e = threadIdx.x; e < p.experts; e += kThreads) {
      p.counts[e] = valid ? p.bounded_count(e) : 0;
      p.starts[e] = p.masked() ? e * p.capacity : ends[e] - p.counts[e];
    }
  }
  if (valid && p.masked()) {
    for (int64_t row = blockIdx.x; p.zero_masked && row < p.rows; row += gridDim.x) {
      if (row % p.capacity < p.bounded_count(row / p.capacity)) continue;
      for (int i = threadIdx.x; i < p.width; i += kThreads) store(p.out, row * p.width + i, 0.f);
    }
    return;
  }
  const int64_t spare = valid ? used_rows * p.width : 0, end = int64_t{p.rows} * p.width;
  for (int64_t i = spare + blockIdx.x * kThreads + threadIdx.x; i < end;
       i += gridDim.x * kThreads) {
    store(p.out, i, valid ? 0.f : NAN);
  }
}

__global__ __launch_bounds__(kThreads) void slots_kernel(const SlotParams p) {
  extern __shared__ int64_t ends[];
  const int64_t pair = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (pair % 16 == 0 && pair < p.pairs) prefetch(p.expert_ids, pair), prefetch(p.offsets, pair);
  if (pair % 16 == 0 && pair < p.experts) prefetch(p.counts, pair);
  prefetch(p.read_next);
  await_earlier_kernels();
  const int64_t expert = pair < p.pairs ? p.expert_ids[pair] : -1;
  const int64_t offset = pair < p.pairs ? p.offsets[pair] : -1;
  scan_counts(p.experts, [&](int e) { return p.count(e); }, ends);
  if (pair < p.pairs) p.slots[pair] = p.slot(expert, offset, ends);
  for (int e = threadIdx.x; blockIdx.x == 0 && e < p.experts; e += kThreads) p.ends[e] = ends[e];
}

}  // namespace

Status run(const SegmentParams& params, const Gpu& gpu) {
  const int64_t needed = ceil_div(int64_t{params.rows} * params.width, 16 * kThreads);
  const Grid grid{dim3(std::clamp<int64_t>(needed, 1, gpu.sm_count * (params.zero_masked ? 4 : 1))),
                  kThreads, params.experts * sizeof(int64_t)};
  return launch("segments", segments_kernel, grid, gpu, params);
}

Status run(const SlotParams& params, const Gpu& gpu) {
  const Grid grid{dim3(std::max(1, ceil_div(params.pairs, kThreads))), kThreads,
                  params.experts * sizeof(int64_t)};
  return launch("slots", slots_kernel, grid, gpu, params);
}

}  // namespace paddle_moe
