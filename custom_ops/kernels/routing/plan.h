// Plan: a stable counting sort of the pairs (token, choice) by expert. A pair's rank is its row.
#pragma once

#include <algorithm>

#include "kernels/common/dtype.h"
#include "kernels/common/target.h"

namespace paddle_moe {

// Each GEMM that follows a plan claims its tiles from a counter of its own, which the plan zeroes.
constexpr int kTileCounters = 2;

struct PlanParams {
  Integers expert_ids;     // [T,K]; an id outside [0,E) gets no row
  int32_t* starts;         // [E] each expert's first row
  int32_t* counts;         // [E]
  int32_t* row_tokens;     // [T·K] each row's token; unwritten past the last row
  int32_t* token_rows;     // [T,K] each pair's row, or −1
  int32_t* tile_counters;  // [kTileCounters]
  int32_t* scratch;        // [plan_blocks(T·K), E]
  int pairs;               // T·K
  int top_k;
  int experts;

  MOE_HOST_DEVICE int expert_of(int64_t pair) const {
    const int64_t id = expert_ids[pair];
    return id >= 0 && id < experts ? id : -1;
  }
};

// Every block reads every other's histogram, so their number is capped.
inline int plan_blocks(int pairs) { return std::min(ceil_div(pairs, 2048), 128); }

Status run(const PlanParams& params, const Cpu& cpu);
Status run(const PlanParams& params, const Gpu& gpu);

}  // namespace paddle_moe
