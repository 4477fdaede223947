// How the blocks that split a tile's depth add up their sums, and write the logits.
//
// A piece is a thread's four sums for eight tokens, and the blocks own the pieces in turn. A thread
// sends each piece from its registers to the same thread of the owner. Few warps run this, once, so
// every instruction shows: the splits are a template parameter, to make all offsets constant.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "kernels/arch/sm90/barrier.cuh"
#include "kernels/routing/sm90/logits.cuh"
#include "kernels/routing/sm90/shape.h"

namespace paddle_moe::sm90 {

// By one thread, before the cluster first meets.
__device__ inline void expect_pieces(Barrier& received, const ScoreShape& shape, int split) {
  const int places = (shape.pieces() - split + shape.splits - 1) / shape.splits;
  received.init(1);
  received.arrive_and_expect_tx(places * (shape.splits - 1) * shape.place_bytes());
}

template <int kTokens, int kSplits>
class SplitSums {
 public:
  // The inbox is [warps,kPlaces,kSplits − 1,32]. The tile's blocks have ranks from `first_rank` on.
  __device__ __forceinline__ SplitSums(const float (&sums)[kTokens / 2], int split, int first_rank,
                                       float4* inbox, Barrier& received)
      : split_(split) {
    inbox += threadIdx.x / 32 * kPlaces * (kSplits - 1) * 32 + threadIdx.x % 32;
#pragma unroll
    for (int owner = 0; owner < kSplits; ++owner) {
      const uint32_t to = in_block(first_rank + owner, inbox + index(0, max(owner ^ split, 1)));
      const uint32_t barrier = in_block(first_rank + owner, &received);
#pragma unroll
      for (int place = 0, i = 4 * owner; i < kTokens / 2; ++place, i += 4 * kSplits) {
        const float4 piece{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
        if (kSplits == 1 || owner == split) {
          totals_[place] = piece;
        } else {
          send(piece, to + index(place, 1) * sizeof(float4), barrier);
        }
      }
    }
    if constexpr (kSplits > 1) wait(received, 0);
#pragma unroll
    for (int place = 0; place < kPlaces; ++place) totals_[place] = total<kSplits>(inbox, place, 0);
  }

  // The tile begins at `token`, and `expert` is the first of this thread's two.
  __device__ __forceinline__ void write(const ScoreParams& p, int token, int expert) const {
    const int first = kPieceTokens * split_ + threadIdx.x % 4 * 2;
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
  static constexpr int kPlaces = ceil_div(kTokens / kPieceTokens, kSplits);

  // `distance` is the sender's split xor the owner's.
  __device__ __forceinline__ static int index(int place, int distance) {
    return (place * (kSplits - 1) + distance - 1) * 32;
  }

  __device__ __forceinline__ static uint32_t in_block(int rank, const void* here) {
    return cute::set_block_rank(cute::cast_smem_ptr_to_uint(here), rank);
  }

  __device__ __forceinline__ static void send(float4 piece, uint32_t to, uint32_t barrier) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
        " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
        "f"(piece.x), "f"(piece.y), "f"(piece.z), "f"(piece.w), "r"(barrier)
        : "memory");
  }

  // A tree over the distances gives the same bits whichever block owns the piece.
  template <int kCount>
  __device__ __forceinline__ float4 total(const float4* inbox, int place, int distance) const {
    if constexpr (kCount == 1) {
      return distance == 0 ? totals_[place] : inbox[index(place, distance)];
    } else {
      float4 sum = total<kCount / 2>(inbox, place, distance);
      add(sum, total<kCount / 2>(inbox, place, distance + kCount / 2));
      return sum;
    }
  }

  // A piece has two adjacent tokens, of `expert` and of the eighth after it.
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
    for (int i = 0; i < 4 * kPlaces; ++i) {
      const int token = i / 4 * kPieceTokens * kSplits + i / 2 % 2, e = i % 2;
      const Out logit = round((&totals_[i / 4].x)[2 * e + token % 2] + bias[e]);
      if (exists[e] && token < tokens) (out + int64_t{token} * p.experts)[8 * e] = logit;
    }
  }

  int split_;
  float4 totals_[kPlaces] = {};
};

}  // namespace paddle_moe::sm90
