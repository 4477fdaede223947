// A thread takes a slot.
#include "kernels/common/launch.cuh"
#include "kernels/routing/destinations.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void destinations_kernel(const DestinationParams p) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  await_earlier_kernels();
  if (index < p.count()) p(index);
}

__global__ __launch_bounds__(kThreads) void place_slots_kernel(const PlaceParams p,
                                                               const int bins) {
  extern __shared__ int pairs[];
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  for (int rank = threadIdx.x; rank < bins; rank += kThreads) pairs[rank] = 0;
  __syncthreads();
  await_earlier_kernels();
  if (index < p.destinations.all_slots()) {
    const SlotTarget to = p.place(index);
    if (bins > 0 && to.rank >= 0) atomicAdd(pairs + to.rank, to.pairs);
  }
  __syncthreads();
  for (int rank = threadIdx.x; rank < bins; rank += kThreads) {
    if (pairs[rank] > 0) atomicAdd(p.pair_counts + rank, pairs[rank]);
  }
}

}  // namespace

Status run(const DestinationParams& p, const Gpu& gpu) {
  const Grid grid{dim3(ceil_div(p.count(), kThreads)), kThreads};
  return launch("destinations", destinations_kernel, grid, gpu, p);
}

Status run(const PlaceParams& p, const Gpu& gpu) {
  const int bins = p.pair_counts ? p.destinations.ranks : 0;
  const Grid grid{dim3(ceil_div(p.destinations.all_slots(), kThreads)), kThreads,
                  bins * sizeof(int)};
  return launch("destinations", place_slots_kernel, grid, gpu, p, bins);
}

}  // namespace paddle_moe
