// Barriers in shared memory, and a role's place in a ring of them.
#pragma once

#include <cutlass/arch/barrier.h>

namespace paddle_moe::sm90 {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

__device__ __forceinline__ void wait(const Barrier& barrier, uint32_t parity) {
#ifdef PADDLE_MOE_BOUNDED_WAITS  // for kernel work: a wrong barrier traps instead of hanging
  for (int tries = 0; !barrier.try_wait(parity); ++tries) {
    if (tries > 1 << 20) __trap();
  }
#else
  barrier.wait(parity);
#endif
}

template <int kSize>
struct Cursor {
  uint32_t count = 0;

  __device__ int index() const { return count % kSize; }
  __device__ uint32_t parity() const { return count / kSize % 2; }
};

}  // namespace paddle_moe::sm90
