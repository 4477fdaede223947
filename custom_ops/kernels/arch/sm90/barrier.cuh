// Barriers in shared memory, and a role's place in a ring of them.
#pragma once

#include <cutlass/arch/barrier.h>

namespace paddle_moe::sm90 {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// For kernel work, PADDLE_MOE_BOUNDED_WAITS makes a wrong wait trap instead of hanging.
struct WaitLimit {
  int tries = 0;

  __device__ __forceinline__ void spend() {
#ifdef PADDLE_MOE_BOUNDED_WAITS
    if (++tries > 1 << 21) __trap();
#endif
  }
};

__device__ __forceinline__ void wait(const Barrier& barrier, uint32_t parity) {
#ifdef PADDLE_MOE_BOUNDED_WAITS
  for (WaitLimit limit; !barrier.try_wait(parity);) limit.spend();
#else
  barrier.wait(parity);
#endif
}

// In the name of `count` threads.
__device__ __forceinline__ void arrive_for(Barrier& barrier, int count) {
  asm volatile(
      "mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(cute::cast_smem_ptr_to_uint(&barrier)),
      "r"(count));
}

// Does not wait, and so can be asked well before its answer is needed.
__device__ __forceinline__ bool has_passed(const Barrier& barrier, uint32_t parity) {
  return barrier.test_wait(parity);
}

template <int kSize>
struct FixedPipelineState {
  uint32_t count = 0;

  __device__ int index() const { return count % kSize; }
  __device__ uint32_t parity() const { return count / kSize % 2; }
};

// A Cursor whose size is known only at run time.
struct PipelineState {
  int stages, index = 0;
  uint32_t parity = 0;

  __device__ int previous() const { return (index == 0 ? stages : index) - 1; }
  __device__ void advance() {
    if (++index == stages) index = 0, parity ^= 1;
  }
};

// Named barriers. 0 and 1 hand over the staging slots.
constexpr uint32_t kConsumersBarrier = 2;

}  // namespace paddle_moe::sm90
