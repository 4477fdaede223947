// Positions from sorted runs. A whole warp calls each function with the same arguments.
#pragma once

#include "kernels/common/warp.cuh"
#include "kernels/routing/runs.h"

namespace paddle_moe {

// The pairs of experts below `expert` in this lane's run.
__device__ __forceinline__ int pairs_below(const SortedRuns& runs, int expert) {
  const int run = threadIdx.x % kRuns;
  const int below = runs.below[expert * kRuns + run], total = runs.totals[run];
  return expert < runs.experts[run] ? below : total;  // all three loads are in flight at once
}

__device__ __forceinline__ int start_of(const SortedRuns& runs, int expert) {
  return warp_sum(pairs_below(runs, expert));
}

// Before the plan's limit.
__device__ __forceinline__ int position_of(const PlanParams& p, const SortedRuns& runs, int pair,
                                           int expert) {
  const bool earlier_run = int64_t{threadIdx.x % kRuns + 1} * runs.run_pairs <= pair;
  const int rank = runs.ranks[pair], before = pairs_below(runs, expert + earlier_run);
  return rank + warp_sum(p.within_expert ? before - pairs_below(runs, expert) : before);
}

}  // namespace paddle_moe
