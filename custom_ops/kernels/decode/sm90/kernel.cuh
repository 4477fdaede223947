// The persistent decode kernel: plan, both products of the routed and the shared experts, combine.
//
// Every block makes the same plan for itself, and then claims tasks from one queue (queue.h). The
// weights stream on from the first product into the second without a pause.
//
//   one or two math groups   math.cuh
//   one warp, the loader     transfers.cuh: claims tasks, finds their pairs, loads their weights
//   one warp, the publisher  publisher.cuh
//   two gatherer warps       transfers.cuh: rows of x or of the activations
#pragma once

#include <algorithm>

#include "kernels/decode/sm90/combine.cuh"
#include "kernels/decode/sm90/math.cuh"
#include "kernels/decode/sm90/plan.cuh"
#include "kernels/decode/sm90/transfers.cuh"

namespace paddle_moe::sm90::decode {

template <class T, Variant kVariant>
__global__ __launch_bounds__(block_threads(kVariant),
                             1) void experts_kernel(const __grid_constant__ ExpertsParams p) {
  constexpr int kThreads = block_threads(kVariant),
                kConsumerWarps = consumer_threads(kVariant) / 32;
  extern __shared__ __align__(1024) uint8_t bytes[];
  const Memory memory(p, bytes);
  const int warp = uniform(threadIdx.x / 32);

  if (warp < 4 && cute::elect_one_sync()) {
    Shared& shared = memory.shared;
    Barrier* barriers =
        warp == 0 ? shared.announced
                  : (warp == 1 ? shared.full : (warp == 2 ? shared.gathered : shared.empty));
    constexpr int kLoads = weight_arrivals(format_of(kVariant));
    const int arrivals =
        warp == 0 ? 32 : (warp == 1 ? kLoads : (warp == 2 ? kGatherThreads : kConsumerWarps));
#pragma unroll
    for (int i = 0; i < kQueuedTasks; ++i) {
      if (warp == 0 || i < kMostStages) barriers[i].init(arrivals);
    }
    if (warp == 1) shared.update_full.init(consumer_threads(kVariant));
    if (warp == 2) shared.update_empty.init(32);
  }
  if (uses_weight_map(format_of(kVariant)) && warp == kConsumerWarps && cute::elect_one_sync()) {
    for (int stack = p.partitions[kSharedStack].splits[1] ? 0 : 1; stack < kStacks; ++stack) {
      for (const Gemm& product : p.stacks[stack].gemms)
        cute::prefetch_tma_descriptor(&product.weights);
    }
  }
  int* counts = reinterpret_cast<int*>(memory.pipeline);
  for (int e = threadIdx.x; !has_few_pairs(p) && e < p.experts; e += kThreads) counts[e] = 0;
  cutlass::arch::fence_barrier_init();
  __syncthreads();
  await_earlier_kernels();

  const int claimed = warp == kConsumerWarps ? claim(p) : 0;
  if (!has_few_pairs(p)) {
    plan_pairs<kThreads>(p, memory, counts);
  } else if (warp == kConsumerWarps) {
    plan_few_pairs(p, memory);
  }
  if (warp < kConsumerWarps) {
    run_consumer<T, kVariant>(p, memory, warp / 4);
  } else if (warp == kConsumerWarps) {
    run_producer<kVariant>(p, memory, claimed);
  } else if (warp == kConsumerWarps + 1) {
    Publisher{memory.shared}.run(&p.counters->finished);
  } else {
    run_gatherer<kVariant>(p, memory, threadIdx.x % kGatherThreads);
  }
  combine<T>(p, memory);
}

template <class T, Variant kVariant>
Status launch_experts(ExpertsParams& p, const Gpu& gpu) {
  constexpr int kForNextLaunch = 4 * 1024;
  const int after_stages = Memory::bytes_after_stages(p);
  p.stage_bytes = StageLayout<kVariant>::bytes(p);
  p.stages =
      std::min((kHopperSharedBytes - kForNextLaunch - after_stages) / p.stage_bytes, kMostStages);
  for (int& window : p.windows) window = std::min(window, p.stages);
  const Grid grid{dim3(gpu.sm_count), block_threads(kVariant),
                  size_t(p.stages) * p.stage_bytes + after_stages};
  return launch("Hopper decode", experts_kernel<T, kVariant>, grid, gpu, p);
}

}  // namespace paddle_moe::sm90::decode
