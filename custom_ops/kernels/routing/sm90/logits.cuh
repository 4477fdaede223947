// The last step of both kernels: the bias, and the store.
#pragma once

#include "kernels/common/dtype.cuh"
#include "kernels/routing/score.h"

namespace paddle_moe::sm90 {

__device__ __forceinline__ void add(float4& sum, float4 v) {
  sum = {sum.x + v.x, sum.y + v.y, sum.z + v.z, sum.w + v.w};
}

__device__ __forceinline__ void store_logit(const ScoreParams& p, int64_t token, int expert,
                                            float sum) {
  if (token >= p.tokens || expert >= p.experts) return;
  store(p.logits, token * p.experts + expert, p.bias.data ? sum + load(p.bias, expert) : sum);
}

}  // namespace paddle_moe::sm90
