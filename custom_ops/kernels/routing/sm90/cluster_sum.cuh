// Partial sums travel between a cluster's blocks as asynchronous stores that count down a barrier
// at the receiver. Ordinary stores would need a cluster-wide fence.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "kernels/common/dtype.cuh"
#include "kernels/routing/score.h"

namespace paddle_moe::sm90 {

using Inbox = cutlass::arch::ClusterTransactionBarrier;

// One thread calls this, and a cluster barrier must follow before anything is sent.
__device__ __forceinline__ void open_inbox(Inbox& inbox, int bytes) {
  inbox.init(1);
  inbox.arrive_and_expect_tx(bytes);
  cutlass::arch::fence_barrier_init();
}

// `target` and `inbox` are this block's copies of what is written in block `rank`.
__device__ __forceinline__ void send(float4 v, float4* target, Inbox& inbox, int rank) {
  const auto remote = [&](void* local) {
    return cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), rank);
  };
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, "
      "[%1];" ::"r"(remote(target)),
      "r"(remote(&inbox)), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
      : "memory");
}

__device__ __forceinline__ void add(float4& sum, float4 v) {
  sum = {sum.x + v.x, sum.y + v.y, sum.z + v.z, sum.w + v.w};
}

__device__ __forceinline__ void store_logit(const ScoreParams& p, int64_t token, int expert,
                                            float sum) {
  if (token >= p.tokens || expert >= p.experts) return;
  store(p.logits, token * p.experts + expert, p.bias.data ? sum + load(p.bias, expert) : sum);
}

// Two adjacent logits, from an even expert.
__device__ __forceinline__ void store_pair(const ScoreParams& p, int64_t token, int expert,
                                           float first, float second) {
  if (p.logits.dtype == DType::kFloat32 && p.experts % 2 == 0 && !p.bias.data) {
    if (token >= p.tokens || expert >= p.experts) return;
    static_cast<float2*>(p.logits.data)[(token * p.experts + expert) / 2] = {first, second};
  } else {
    store_logit(p, token, expert, first);
    store_logit(p, token, expert + 1, second);
  }
}

}  // namespace paddle_moe::sm90
