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

// Four adjacent logits, from an expert that is a multiple of four.
__device__ __forceinline__ void store_logits(const ScoreParams& p, int64_t token, int expert,
                                             float4 sums) {
  if (p.logits.dtype == DType::kFloat32 && p.experts % 4 == 0 && !p.bias.data) {
    if (expert < p.experts)
      static_cast<float4*>(p.logits.data)[(token * p.experts + expert) / 4] = sums;
  } else {
#pragma unroll 1
    for (int i = 0; i < 4; ++i, sums = {sums.y, sums.z, sums.w})
      store_logit(p, token, expert + i, sums.x);
  }
}

}  // namespace paddle_moe::sm90
