// Plan: a stable counting sort of the pairs (token, choice) by expert. A pair's rank is its row.
#pragma once

#include <algorithm>

#include "kernels/common/dtype.h"
#include "kernels/common/target.h"

namespace paddle_moe {

// Each GEMM that follows a plan claims its tiles from a counter of its own, which the plan zeroes.
constexpr int kTileCounters = 5;

// Only `positions` and `scratch` are needed; the other outputs are written if given.
struct PlanParams {
  Integers expert_ids;  // [T,K]; an id outside [0,E) gets no row
  int pairs = 0;        // T·K
  int top_k = 0;
  int experts = 0;

  int32_t* positions = nullptr;  // [T,K] each pair's row, or −1
  bool choice_major = false;     // `positions` is [K,T]
  bool within_expert = false;    // positions count from their expert's start
  int limit = INT32_MAX;         // positions from this on become −1

  int32_t* starts = nullptr;         // [E] each expert's first row
  int32_t* counts = nullptr;         // [E], up to `limit`
  int32_t* row_tokens = nullptr;     // each row's token; unwritten past the last row
  float* row_weights = nullptr;      // each row's entry of `weights`, likewise
  Floats weights;                    // [T,K]
  int32_t* kept_ids = nullptr;       // [T,K] the ids, and −1 where the position is
  int32_t* tile_counters = nullptr;  // [kTileCounters]
  int32_t* finished_rows = nullptr;  // [E] are zeroed: see GemmParams
  int32_t* scratch = nullptr;        // [scratch_size()]

  // Every block reads every other's histogram, so their number is capped.
  int blocks() const { return std::clamp(ceil_div(pairs, 1024), 1, pairs <= 1 << 17 ? 64 : 128); }
  int64_t scratch_size() const { return int64_t{blocks()} * experts; }

  MOE_HOST_DEVICE bool is_expert(int64_t id) const { return id >= 0 && id < experts; }

  MOE_HOST_DEVICE int expert_of(int64_t pair) const {
    const int64_t id = expert_ids[pair];
    return is_expert(id) ? id : -1;
  }

  // Returns the position of the expert's first pair.
  MOE_HOST_DEVICE int record_expert(int expert, int start, int count, bool write) const {
    if (write && starts) starts[expert] = start;
    if (write && finished_rows) finished_rows[expert] = 0;
    if (write && counts) counts[expert] = lesser(count, limit);
    return within_expert ? 0 : start;
  }

  MOE_HOST_DEVICE void record_pair(int pair, int position) const {
    const int token = pair / top_k;
    if (position >= limit) position = -1;
    positions[choice_major ? pair % top_k * (pairs / top_k) + token : pair] = position;
    if (position >= 0 && row_tokens) row_tokens[position] = token;
    if (kept_ids) kept_ids[pair] = position < 0 ? -1 : expert_of(pair);
  }
};

Status run(const PlanParams& params, const Cpu& cpu);
Status run(const PlanParams& params, const Gpu& gpu);

// The first half of a plan. The pairs are cut into runs, and each run is sorted alone. A pair's
// position is then a sum with one term for each run. The row copy computes those sums for its own
// pairs, which saves a launch.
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
