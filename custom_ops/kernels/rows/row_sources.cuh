// The two ways for spread.cu to learn its rows. Each has spare_blocks() blocks beyond the tokens',
// which call finish() with a function that zeroes a row. kLeadingBlocks, all or none, come first.
#pragma once

#include "kernels/routing/runs.cuh"
#include "kernels/rows/spread.h"

namespace paddle_moe {

struct MappedRows {
  static constexpr int kCheckedRows = 32;  // by a spare block: one for each lane
  static constexpr int kLeadingBlocks = 0;

  int spare_blocks(const SpreadParams& p) const {
    return p.row_pairs ? ceil_div(p.row_count(), kCheckedRows) : 0;
  }

  // Waits for earlier kernels, then fills rows [K] in shared memory.
  __device__ void find(const SpreadParams& p, int token, int* rows) const {
    await_earlier_kernels();
    for (int k = threadIdx.x; k < p.map.choices; k += blockDim.x) rows[k] = p.map.row(token, k);
  }

  template <class Zero>
  __device__ void finish(const SpreadParams& p, int block, Zero&& zero) const {
    const int64_t first = int64_t{block} * kCheckedRows, candidate = first + threadIdx.x % 32;
    unsigned spare = __ballot_sync(kWholeWarp, candidate < p.row_count() && p.is_spare(candidate));
    for (; spare != 0; spare &= spare - 1) zero(first + __ffs(spare) - 1);
  }
};

// From the runs that the launch before sorts. It also completes their plan.
struct SortedRows {
  static constexpr int kSpareBlocks = 256;
  static constexpr int kLeadingBlocks = kSpareBlocks;  // at the end their loads would delay it

  PlanParams plan;
  SortedRuns runs;

  int spare_blocks(const SpreadParams&) const { return kSpareBlocks; }

  __device__ void find(const SpreadParams& p, int token, int* rows) const {
    constexpr int kBatch = 2;  // pairs whose loads a warp has in flight
    const int lane = threadIdx.x % 32, stride = blockDim.x / 32 * kBatch;
    // The launch before has waited for the ids.
    const auto read_experts = [&](int first, int (&experts)[kBatch]) {
      for (int i = 0; i < kBatch; ++i)
        experts[i] = first + i < plan.top_k ? plan.expert_of(token * plan.top_k + first + i) : -1;
    };
    int first = threadIdx.x / 32 * kBatch, experts[kBatch];
    read_experts(first, experts);
    await_earlier_kernels();
    for (; first < plan.top_k; read_experts(first += stride, experts)) {
      int positions[kBatch];
      for (int i = 0; i < kBatch; ++i) {
        const int pair = token * plan.top_k + min(first + i, plan.top_k - 1);
        positions[i] = position_of(plan, runs, pair, max(experts[i], 0));
      }
      for (int i = 0; i < kBatch; ++i) {
        if (lane != i || first + i >= plan.top_k) continue;
        const bool kept = experts[i] >= 0 && positions[i] < plan.limit;
        plan.positions[p.map.index(token, first + i)] = kept ? positions[i] : -1;
        rows[first + i] =
            kept ? (plan.within_expert ? experts[i] * plan.limit : 0) + positions[i] : kNoRow;
      }
    }
  }

  template <class Zero>
  __device__ void finish(const SpreadParams&, int block, Zero&& zero) const {
    for (int e = block; plan.counts && e < plan.experts; e += kSpareBlocks) {
      const int start = start_of(runs, e);
      plan.record_expert(e, start, start_of(runs, e + 1) - start, threadIdx.x == 0);
    }
    if (plan.within_expert) return;
    for (int64_t row = int64_t{start_of(runs, plan.experts)} + block; row < plan.limit;
         row += kSpareBlocks)
      zero(row);
  }
};

}  // namespace paddle_moe
