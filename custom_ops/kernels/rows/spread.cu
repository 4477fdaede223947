// The row copy by a given map, and together with its plan.
#include "kernels/rows/spread.cuh"

namespace paddle_moe {
namespace {

using namespace spread;

// A whole warp calls each of these three functions with the same arguments.

// The pairs of experts below `expert` in this lane's run.
__device__ __forceinline__ int pairs_below(const SortedRuns& runs, int expert) {
  const int run = threadIdx.x % kRuns;
  const int below = runs.below[expert * kRuns + run], total = runs.totals[run];
  return expert < runs.experts[run] ? below : total;  // all three loads are in flight at once
}

__device__ __forceinline__ int start_of(const SortedRuns& runs, int expert) {
  return warp_sum(pairs_below(runs, expert));
}

// This does not apply the plan's limit.
__device__ __forceinline__ int position_of(const PlanParams& p, const SortedRuns& runs, int pair,
                                           int expert) {
  const bool earlier_run = int64_t{threadIdx.x % kRuns + 1} * runs.run_pairs <= pair;
  const int rank = runs.ranks[pair], before = pairs_below(runs, expert + earlier_run);
  return rank + warp_sum(p.within_expert ? before - pairs_below(runs, expert) : before);
}

// Finds the rows from the runs that the launch before has sorted, and completes their plan.
struct SortedRows : PlainRows {
  static constexpr int kSpareBlocks = 256;
  static constexpr int kLeadingBlocks = kSpareBlocks;  // Run last, they would finish late.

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

__global__ void invert_kernel(const InvertParams p) {
  const int64_t pair = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  await_earlier_kernels();
  if (pair < p.map.tokens * p.map.choices) p.record(pair);
}

}  // namespace

Status run(const SpreadParams& p, const Gpu& gpu) {
  if (!p.weights.data) return copy_bytes(p, MappedRows{}, gpu);
  return with_row_type(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    return is_aligned(p) ? launch_spread<T, 16 / sizeof(T), true>(p, MappedRows{}, gpu)
                         : launch_spread<T, 1, true>(p, MappedRows{}, gpu);
  });
}

Status run(const SortParams& p, const Gpu& gpu) {
  const Status status = sort_runs(p.plan, p.copy.first_rows(), gpu);
  return status.ok() ? copy_bytes(p.copy, SortedRows{{}, p.plan, SortedRuns(p.plan)}, gpu) : status;
}

Status run(const InvertParams& params, const Gpu& gpu) {
  const int blocks = std::max(1, ceil_div(params.map.tokens * params.map.choices, kThreads));
  return launch("row copy", invert_kernel, {dim3(blocks), kThreads}, gpu, params);
}

}  // namespace paddle_moe
