// While you work on a kernel, PADDLE_MOE_BOUNDED_WAITS makes a wrong wait trap instead of hang.
#pragma once

namespace paddle_moe {

struct WaitLimit {
  int tries = 0;

  __device__ __forceinline__ void spend() {
#ifdef PADDLE_MOE_BOUNDED_WAITS
    if (++tries > 1 << 21) __trap();
#endif
  }
};

}  // namespace paddle_moe
