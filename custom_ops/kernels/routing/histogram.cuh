#pragma once

#include "kernels/common/dtype.h"

namespace paddle_moe {

// A block counts each expert's pairs in [begin, end) for which keep(pair) is true. It then calls
// add(expert, count) for each expert that has any. `bins` [E] lies in shared memory.
template <class Keep, class Add>
__device__ void count_pairs(Integers expert_ids, int64_t begin, int64_t end, int experts, int* bins,
                            Keep&& keep, Add&& add) {
  for (int e = threadIdx.x; e < experts; e += blockDim.x) bins[e] = 0;
  __syncthreads();
  for (int64_t pair = begin + threadIdx.x; pair < end; pair += blockDim.x) {
    const int64_t id = expert_ids[pair];
    if (id >= 0 && id < experts && keep(pair)) atomicAdd(&bins[id], 1);
  }
  __syncthreads();
  for (int e = threadIdx.x; e < experts; e += blockDim.x) {
    if (bins[e] > 0) add(e, bins[e]);
  }
}

}  // namespace paddle_moe
