#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "kernels/common/dtype.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/routing/route.h"
#include "kernels/routing/segments.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 512;
constexpr int kExpertsPerThread = kMaxExperts / kThreads;

// Every block scans the counts, to learn where the spare rows begin.
__global__ __launch_bounds__(kThreads) void segments_kernel(const SegmentParams p) {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  await_earlier_kernels();

  const int first = threadIdx.x * kExpertsPerThread;
  int64_t counts[kExpertsPerThread], starts[kExpertsPerThread], used_rows;
  for (int i = 0; i < kExpertsPerThread; ++i) {
    counts[i] = first + i < p.experts ? bounded_count(p.given_counts[first + i], p.rows) : 0;
  }
  Scan(scan_storage).ExclusiveSum(counts, starts, used_rows);
  const bool valid = used_rows <= p.rows;

  if (blockIdx.x == 0) {
    if (threadIdx.x == 0) *p.tile_counter = 0;
    for (int i = 0; i < kExpertsPerThread; ++i) {
      if (first + i >= p.experts) continue;
      p.starts[first + i] = valid ? starts[i] : 0;
      p.counts[first + i] = valid ? counts[i] : 0;
    }
  }
  const int64_t spare = valid ? used_rows * p.width : 0, end = int64_t{p.rows} * p.width;
  for (int64_t i = spare + blockIdx.x * kThreads + threadIdx.x; i < end;
       i += gridDim.x * kThreads) {
    store(p.out, i, valid ? 0.f : NAN);
  }
}

}  // namespace

Status run(const SegmentParams& params, const Gpu& gpu) {
  const int64_t needed = ceil_div(int64_t{params.rows} * params.width, 16 * kThreads);
  const Grid grid{dim3(std::min<int64_t>(needed, gpu.sm_count)), kThreads};
  return launch("segments", segments_kernel, grid, gpu, params);
}

}  // namespace paddle_moe
