// Barriers in shared memory, and a role's position in a pipeline of stages.
#pragma once

#include <cutlass/arch/barrier.h>

#include "kernels/common/wait_limit.cuh"
#include "kernels/common/warp.cuh"

namespace paddle_moe::sm90 {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// CUTLASS's own wait would add a sleep, and under CUDA 12 a wait for all earlier loads.
__device__ __forceinline__ void wait(const Barrier& barrier, uint32_t parity) {
  for (WaitLimit limit; !barrier.try_wait(parity);) limit.spend();
}

// Two calls of wait() would ask the second barrier only after the first had answered.
__device__ __forceinline__ void wait(const Barrier& one, const Barrier& other, uint32_t parity) {
  for (WaitLimit limit; !(one.try_wait(parity) & other.try_wait(parity));) limit.spend();
}

// This does not wait, so it can be asked well before its answer is needed.
__device__ __forceinline__ bool has_passed(const Barrier& barrier, uint32_t parity) {
  return barrier.test_wait(parity);
}

// One thread arrives in the name of `count` threads.
__device__ __forceinline__ void arrive_for(Barrier& barrier, int count) {
  asm volatile(
      "mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(cute::cast_smem_ptr_to_uint(&barrier)),
      "r"(count));
}

// The thread arrives once its cp.async copies have landed.
__device__ __forceinline__ void arrive_after_copies(Barrier& barrier) {
  cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&barrier));
}

template <int kStages>
struct FixedPipelineState {
  uint32_t count = 0;

  __device__ int index() const { return count % kStages; }
  __device__ uint32_t parity() const { return count / kStages % 2; }
};

// The same for a number of stages that is known only at run time.
struct PipelineState {
  int stages, index = 0;
  uint32_t parity = 0;

  __device__ int previous() const { return (index == 0 ? stages : index) - 1; }
  __device__ void advance() {
    if (++index == stages) index = 0, parity ^= 1;
  }
};

}  // namespace paddle_moe::sm90
