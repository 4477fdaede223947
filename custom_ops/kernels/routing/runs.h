// Half a plan, for a kernel that needs only its own pairs' positions and can save a launch by
// finding them itself. The pairs are cut into runs, and each run is sorted alone. A pair's position
// is then a sum with one term for each run.
#pragma once

#include "kernels/routing/plan.h"

namespace paddle_moe {

constexpr int kRuns = 32;  // one for each lane

struct SortedRuns {
  int32_t* ranks;    // [T,K] among the same expert's pairs in the same run
  int32_t* below;    // [E+1,kRuns] a run's pairs of lower experts; unwritten from its `experts` on
  int32_t* experts;  // [kRuns] one more than a run's greatest expert
  int32_t* totals;   // [kRuns] its pairs that have an expert
  int run_pairs;

  static int64_t scratch_size(const PlanParams& p) {
    return int64_t{p.pairs} + (p.experts + 3) * kRuns;
  }

  explicit SortedRuns(const PlanParams& p)
      : below(p.scratch),
        experts(below + (p.experts + 1) * kRuns),
        totals(experts + kRuns),
        run_pairs(std::max(1, ceil_div(p.pairs, kRuns))) {
    ranks = totals + kRuns;
  }
};

// Reads the plan's inputs, and writes only its scratch. It prefetches `read_next`.
Status sort_runs(const PlanParams& params, Bytes read_next, const Gpu& gpu);

}  // namespace paddle_moe
