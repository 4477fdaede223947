// Split-K over a cluster: how its blocks add up their accumulators, and write the logits.
//
// A fragment is a thread's four accumulators for eight tokens, and the blocks own the fragments in
// turn. A thread sends each fragment from its registers to the same thread of the owner. Few warps
// run this, and only once, so every instruction adds to the latency. The number of splits is
// therefore a template parameter, which makes all offsets constant.
#pragma once

#include "kernels/arch/accumulators.cuh"
#include "kernels/arch/sm90/cluster.cuh"
#include "kernels/common/dtype.cuh"
#include "kernels/routing/sm90/tuning.h"

namespace paddle_moe::sm90 {

__device__ __forceinline__ void add(float4& sum, float4 v) {
  sum = {sum.x + v.x, sum.y + v.y, sum.z + v.z, sum.w + v.w};
}

// Stores into another block, and counts the bytes on that block's barrier. An ordinary store would
// need a fence across the cluster.
__device__ __forceinline__ void send(float4 v, uint32_t to, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(barrier)
      : "memory");
}

// One thread calls this, before the cluster first synchronises.
__device__ inline void expect_fragments(Barrier& received, const ScoreShape& shape, int split) {
  const int turns = (shape.fragments() - split + shape.splits - 1) / shape.splits;
  received.init(1);
  received.arrive_and_expect_tx(turns * (shape.splits - 1) * shape.fragment_bytes());
}

template <int kTokens, int kSplits>
class SplitK {
 public:
  // The inbox is [warps,kTurns,kSplits − 1,32]. The tile's blocks have ranks from `first_rank` on.
  __device__ __forceinline__ SplitK(const float (&acc)[kTokens / 2], int split, int first_rank,
                                    float4* inbox, Barrier& received)
      : split_(split) {
    inbox += threadIdx.x / 32 * kTurns * (kSplits - 1) * 32 + threadIdx.x % 32;
#pragma unroll
    for (int owner = 0; owner < kSplits; ++owner) {
      const uint32_t to = in_block(first_rank + owner, inbox + index(0, max(owner ^ split, 1)));
      const uint32_t barrier = in_block(first_rank + owner, &received);
#pragma unroll
      for (int turn = 0, i = 4 * owner; i < kTokens / 2; ++turn, i += 4 * kSplits) {
        const float4 fragment{acc[i], acc[i + 1], acc[i + 2], acc[i + 3]};
        if (kSplits == 1 || owner == split) {
          totals_[turn] = fragment;
        } else {
          send(fragment, to + index(turn, 1) * sizeof(float4), barrier);
        }
      }
    }
    if constexpr (kSplits > 1) wait(received, 0);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) totals_[turn] = total<kSplits>(inbox, turn, 0);
  }

  // The tile begins at `token`, and `expert` is the first of this thread's two.
  __device__ __forceinline__ void write(const ScoreParams& p, int token, int expert) const {
    const int first = kFragmentTokens * split_ + accumulator_column();
    const int tokens = min(kTokens, p.tokens - token) - first;
    const int64_t start = (int64_t{token} + first) * p.experts + expert;
    if (p.logits.dtype == DType::kFloat32) {
      write(p, tokens, expert, static_cast<float*>(p.logits.data) + start,
            [](float v) { return v; });
    } else {
      write(p, tokens, expert, static_cast<uint16_t*>(p.logits.data) + start, [&](float v) {
        return p.logits.dtype == DType::kFloat16 ? __half_as_ushort(v) : __bfloat16_as_ushort(v);
      });
    }
  }

 private:
  static constexpr int kTurns = ceil_div(kTokens / kFragmentTokens, kSplits);

  // `distance` is the sender's split xor the owner's.
  __device__ __forceinline__ static int index(int turn, int distance) {
    return (turn * (kSplits - 1) + distance - 1) * 32;
  }

  // Summing as a tree over the distances gives the same bits whichever block owns the fragment.
  template <int kCount>
  __device__ __forceinline__ float4 total(const float4* inbox, int turn, int distance) const {
    if constexpr (kCount == 1) {
      return distance == 0 ? totals_[turn] : inbox[index(turn, distance)];
    } else {
      float4 sum = total<kCount / 2>(inbox, turn, distance);
      add(sum, total<kCount / 2>(inbox, turn, distance + kCount / 2));
      return sum;
    }
  }

  // A fragment has two adjacent tokens, of `expert` and of the eighth after it.
  template <class Out, class Round>
  __device__ __forceinline__ void write(const ScoreParams& p, int tokens, int expert, Out* out,
                                        Round round) const {
    const bool exists[2] = {expert < p.experts, expert + 8 < p.experts};
    float bias[2] = {};
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      if (p.bias.data && exists[e]) bias[e] = load(p.bias, expert + 8 * e);
    }
#pragma unroll
    for (int i = 0; i < 4 * kTurns; ++i) {
      const int token = i / 4 * kFragmentTokens * kSplits + i / 2 % 2, e = i % 2;
      const Out logit = round((&totals_[i / 4].x)[2 * e + token % 2] + bias[e]);
      if (exists[e] && token < tokens) (out + int64_t{token} * p.experts)[8 * e] = logit;
    }
  }

  int split_;
  float4 totals_[kTurns] = {};
};

}  // namespace paddle_moe::sm90
