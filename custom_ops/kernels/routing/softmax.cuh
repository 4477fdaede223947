#pragma once

#include "kernels/common/warp.cuh"
#include "kernels/routing/route.h"

namespace paddle_moe {

// A warp finds the softmax of one token, whose e-th logit is logit(e).
template <class Logit>
__device__ Scorer warp_softmax(int experts, Logit&& logit) {
  float most = -INFINITY, sum = 0.f;
  for (int e = threadIdx.x % 32; e < experts; e += 32) most = fmaxf(most, logit(e));
  most = warp_reduce(most, [](float a, float b) { return fmaxf(a, b); });
  for (int e = threadIdx.x % 32; e < experts; e += 32) sum += expf(logit(e) - most);
  return {false, most, warp_sum(sum)};
}

}  // namespace paddle_moe
