// The decode kernel's last step: each token's weighted sum of its parts, in a fixed order.
#pragma once

#include "kernels/common/dtype.cuh"
#include "kernels/common/l2.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/decode/memory.cuh"
#include "kernels/decode/signals.cuh"

namespace paddle_moe::decode {

struct Term {
  int part;  // negative if there is none
  float weight;
};

// A token's terms are the splits of each choice, and then the shared expert's.
template <class Memory>
__device__ __forceinline__ Term term_of(const ExpertsParams& p, const Memory& memory, int token,
                                        int index) {
  const Stack& routed = p.stacks[kRoutedStack];
  const int splits = p.partitions[kRoutedStack].splits[1], routed_terms = routed.choices * splits;
  if (index < routed_terms) {
    const int pair = token * routed.choices + quotient(index, splits);
    if (memory.experts[pair] < 0) return {-1, 0.f};
    return {routed.first_part + token * routed_terms + index,
            p.weights.data ? load(p.weights, pair) : 1.f};
  }
  const int split = index - routed_terms, shared_splits = p.partitions[kSharedStack].splits[1];
  if (split >= shared_splits) return {-1, 0.f};
  return {p.stacks[kSharedStack].first_part + token * shared_splits + split,
          p.gate_logits ? __fdividef(1.f, 1.f + __expf(-p.gate_logits[token])) : 1.f};
}

// Up to kCount terms, which a warp's lanes have looked up, one each.
template <int kCount>
struct Terms {
  int parts[kCount];
  float weights[kCount];

  __device__ __forceinline__ explicit Terms(Term mine) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      parts[i] = __shfl_sync(kWholeWarp, mine.part, i);
      weights[i] = __shfl_sync(kWholeWarp, mine.weight, i);
    }
  }

  __device__ __forceinline__ void add(const float* first_part, int stride, float (&acc)[4]) const {
    float values[kCount][4];
    read_once_written(first_part, parts, stride, values);
    __syncwarp();
#pragma unroll
    for (int n = 0; n < 4 * kCount; ++n)
      acc[n % 4] = fmaf(weights[n / 4], values[n / 4][n % 4], acc[n % 4]);
  }
};

constexpr int kSlab = 128;  // columns

// The lanes share out the terms that the warp has just added.
template <int kTerms>
__device__ __forceinline__ void discard_slabs(const ExpertsParams& p, Term mine, int first_column) {
  constexpr int kLineFloats = kCacheLineBytes / sizeof(float);
  const int lane = threadIdx.x % 32, end = min(first_column + kSlab, p.hidden);
  const int64_t part = __shfl_sync(kWholeWarp, mine.part, lane % kTerms);
  for (int column = first_column + lane / kTerms * kLineFloats; part >= 0 && column < end;
       column += 32 / kTerms * kLineFloats)
    discard_line(p.parts + part * p.hidden + column);
}

// A warp sums one slab of a token at a time. A block comes here only when the queue is empty,
// so all that it waits for has been claimed. It has the loads of kTerms terms in flight.
template <class T, int kTerms = 16, class Memory>
__device__ __forceinline__ void combine(const ExpertsParams& p, const Memory& memory) {
  const int lane = threadIdx.x % 32, slabs = ceil_div(p.hidden, kSlab), pieces = p.tokens * slabs;
  const int count = p.stacks[kRoutedStack].choices * p.partitions[kRoutedStack].splits[1] +
                    p.partitions[kSharedStack].splits[1];
  const Queue queue = memory.queue(p);
  const int tasks = queue.tasks(kSharedStack, 1) + queue.tasks(kRoutedStack, 1);
  if (blockIdx.x >= pieces) return;

  // As much work as possible comes before the wait, which every warp must join.
  bool waited = p.parts_are_zeroed;
  for (int piece = uniform(threadIdx.x / 32) * gridDim.x + blockIdx.x; piece < pieces || !waited;
       piece += blockDim.x / 32 * gridDim.x) {
    const int token = quotient(min(piece, pieces - 1), slabs);
    const int column = (piece - token * slabs) * kSlab + 4 * lane;
    float acc[4] = {};
#pragma unroll 1
    for (int first = 0; first < count; first += kTerms) {
      const Term mine = term_of(p, memory, token, first + lane);
      const Terms<kTerms> terms(mine);
      if (!waited) {
        if (threadIdx.x == 0) await_count(&p.counters->finished, tasks);
        __syncthreads();
        waited = true;
      }
      if (piece >= pieces) return;
      terms.add(p.parts + min(column, p.hidden - 4), p.hidden * sizeof(float), acc);
      if (p.discards_parts) discard_slabs<kTerms>(p, mine, column & -kSlab);
    }
    auto* y =
        reinterpret_cast<Pack<T, 4>*>(static_cast<T*>(p.y) + int64_t{token} * p.hidden + column);
    if (column < p.hidden) *y = {{T(acc[0]), T(acc[1]), T(acc[2]), T(acc[3])}};
  }
}

}  // namespace paddle_moe::decode
