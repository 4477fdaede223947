// The persistent decode kernel: the plan, both GEMMs of the routed and the shared experts, and the
// combine.
//
// Every block makes the same plan for itself, and then claims tasks from one queue (queue.h). The
// weights stream on from the first GEMM into the second without a pause.
//
//   one or two consumers     consumer.cuh
//   one warp, the producer   producer.cuh: claims tasks, finds their pairs and loads their weights
//   one warp, the publisher  publisher.cuh
//   two gatherer warps       producer.cuh: copy rows of x or of the activations
#pragma once

#include <algorithm>

#include "kernels/decode/combine.cuh"
#include "kernels/decode/sm90/consumer.cuh"
#include "kernels/decode/sm90/producer.cuh"
#include "kernels/formats/dtypes.cuh"

namespace paddle_moe::sm90::decode {

template <class Config>
__global__ __launch_bounds__(Config::kThreads,
                             1) void experts_kernel(const __grid_constant__ ExpertsParams p) {
  constexpr int kThreads = Config::kThreads, kConsumerWarps = Config::kConsumerThreads / 32;
  extern __shared__ __align__(1024) uint8_t bytes[];
  const Memory memory(p, bytes);
  const int warp = uniform(threadIdx.x / 32);

  // Each warp takes one branch, because CUDA 12 puts a fence in each.
  Shared& shared = memory.shared;
  if (warp == 0 && cute::elect_one_sync()) {
    for (Barrier& barrier : shared.announced) barrier.init(32);
    shared.zeros = {};
    shared.update_empty.init(32);
    shared.update_full.init(Config::kConsumerThreads);
  } else if (warp > 0 && warp < 4 && cute::elect_one_sync()) {
    Barrier* barriers = warp == 1 ? shared.full : (warp == 2 ? shared.gathered : shared.empty);
    const int arrivals = warp == 1 ? Config::Format::kArrivals
                                   : (warp == 2 ? Config::kGatherThreads : kConsumerWarps);
    for (int i = 0; i < kMostStages; ++i) barriers[i].init(arrivals);
  }
  if (!Config::Format::kDequantizes && warp == kConsumerWarps && cute::elect_one_sync()) {
    for (int stack = p.partitions[kSharedStack].splits[1] ? 0 : 1; stack < kStacks; ++stack) {
      for (const Gemm& gemm : p.stacks[stack].gemms) cute::prefetch_tma_descriptor(&gemm.weights);
    }
  }
  int* counts = reinterpret_cast<int*>(memory.stages);
  for (int e = threadIdx.x; !has_few_pairs(p) && e < p.experts; e += kThreads) counts[e] = 0;
  cutlass::arch::fence_barrier_init();
  __syncthreads();
  await_earlier_kernels();

  const int claimed = warp == kConsumerWarps ? claim(p) : 0;
  if (!has_few_pairs(p)) {
    plan_pairs<kThreads>(p, memory, counts);
    cutlass::arch::fence_view_async_shared();  // TMA fills the stages next.
    __syncthreads();
  } else if (warp == kConsumerWarps) {
    plan_few_pairs(p, memory);
  }
  if (warp < kConsumerWarps) {
    run_consumer<Config>(p, memory, warp / 4);
  } else if (warp == kConsumerWarps) {
    run_producer<Config>(p, memory, claimed);
  } else if (warp == kConsumerWarps + 1) {
    Publisher{shared}.run(&p.counters->finished);
  } else {
    run_gatherer<Config>(p, memory, threadIdx.x % Config::kGatherThreads);
  }
  combine<typename Config::Element>(p, memory);
}

template <class Config>
Status launch_both(Launches& launches, const Gpu& gpu) {
  ExpertsParams& p = launches.experts;
  for (Stack& stack : p.stacks) {
    for (auto& [map, gemm] : stack.gemms) {
      if (!gemm.w.values) continue;
      const Status status =
          Config::Format::describe(&map, gemm.w, gemm.shape(), gemm.segments.experts);
      if (!status.ok()) return status;
    }
  }
  if (const Status status = launch_prepare(launches.prepare, gpu); !status.ok()) return status;

  constexpr int kForNextLaunch = 4 * 1024;
  const int after_stages = Memory::bytes_after_stages(p);
  p.stage_bytes = Config::stage_bytes(p);
  p.stages =
      std::min((kHopperSharedBytes - kForNextLaunch - after_stages) / p.stage_bytes, kMostStages);
  for (int& window : p.windows) window = std::min(window, p.stages);
  const Grid grid{dim3(gpu.sm_count), Config::kThreads,
                  size_t(p.stages) * p.stage_bytes + after_stages};
  return launch("Hopper decode", experts_kernel<Config>, grid, gpu, p);
}

template <class Format>
Status run(const DecodeParams& params, const Gpu& gpu) {
  Launches launches(params, gpu, Backend::kSm90);
  return with_half_type_for<Format>(params.x.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (Format::kBits == 16) {
      if (launches.tile.consumers == 1)
        return launch_both<KernelConfig<T, Format, true>>(launches, gpu);
    }
    if constexpr (kMayHaveZeroPoints<Format>) {
      const Variant variant = params.routed.w_in.variant;
      if (variant.has_zero_points && variant.group_k == 32)
        return launch_both<FinestGroupsConfig<T, Format>>(launches, gpu);
    }
    return launch_both<KernelConfig<T, Format>>(launches, gpu);
  });
}

}  // namespace paddle_moe::sm90::decode
