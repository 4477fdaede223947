// A block reads a slab (a range of columns) of one token once, and writes it to each of its rows.
#include <algorithm>

#include "kernels/common/warp.cuh"
#include "kernels/routing/route.h"
#include "kernels/rows/spread.h"
#include "kernels/rows/streaming.cuh"

namespace paddle_moe {
namespace {

constexpr int kThreads = 128;
constexpr int kMostThreads = 2 * kThreads;  // only without weights
constexpr int kChunks = 2;                  // that a thread has in flight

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

// The kernel learns its rows from a Source: MappedRows or SortedRows. A Source adds spare_blocks()
// blocks to the grid, which call finish() with a function that zeroes a row. They come first in the
// grid if kLeadingBlocks is not 0, and otherwise last.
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

// Finds the rows from the runs that the launch before has sorted, and completes their plan.
struct SortedRows {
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

struct Shape {
  int chunks;  // of a row
  int slabs;   // blocks that share a row
  Bursts bursts;
};

__device__ __forceinline__ void prefetch_burst(const SpreadParams& p, const Shape& shape,
                                               int token) {
  const int64_t first = shape.bursts.fetched_by(token, p.map.tokens);
  if (first < 0) return;
  prefetch_bytes(static_cast<const uint4*>(p.x.data) + first * shape.chunks,
                 shape.bursts.each * shape.chunks * sizeof(uint4));
}

// Divides a token's weights by the sum of the kept ones if that is positive, and returns the sum.
__device__ __forceinline__ float normalize_weights(const int* rows, int choices, float* weights) {
  float total = 0.f;
  for (int k = 0; k < choices; ++k) total += rows[k] >= 0 ? weights[k] : 0.f;
  __syncthreads();
  for (int k = threadIdx.x; total > 0.f && k < choices; k += blockDim.x) weights[k] /= total;
  __syncthreads();
  return total;
}

template <class T, int kSize, bool kWeighted, class Source>
__global__ __launch_bounds__(kMostThreads) void spread_kernel(const SpreadParams p,
                                                              const Shape shape,
                                                              const Source source) {
  using Vector = Chunk<T, kSize>;
  __shared__ int rows[kMaxChoices];
  __shared__ float weights[kMaxChoices], warp_dots[kWeighted ? kMaxChoices : 1][kThreads / 32];
  const int threads = blockDim.x, choices = p.map.choices, chunks = shape.chunks;
  const unsigned block = blockIdx.x - Source::kLeadingBlocks;
  const int64_t token = block / shape.slabs;
  if (blockIdx.x < Source::kLeadingBlocks || token >= p.map.tokens) {
    await_earlier_kernels();
    const int spare = Source::kLeadingBlocks ? blockIdx.x : block - p.map.tokens * shape.slabs;
    return source.finish(p, spare, [&](int64_t row) {
      for (int chunk = threadIdx.x; chunk < chunks; chunk += threads)
        Vector{}.write(p.rows, row * chunks + chunk);
    });
  }

  const auto read = [&](const void* matrix, int64_t row, int first, Vector(&values)[kChunks]) {
    for (int j = 0, chunk = first + threadIdx.x; j < kChunks; ++j, chunk += threads) {
      values[j] = chunk < chunks ? Vector::read(matrix, row * chunks + chunk) : Vector{};
    }
  };
  const int start = block % shape.slabs * kChunks * threads;
  Vector x[kChunks];
  read(p.x.data, token, start, x);  // while the launch before still runs
  if (shape.bursts.tokens && start + threadIdx.x == 0) prefetch_burst(p, shape, token);
  source.find(p, token, rows);
  for (int k = threadIdx.x; kWeighted && k < choices; k += threads) {
    weights[k] = load(p.weights, token * choices + k);
    for (float& dot : warp_dots[k]) dot = 0.f;
  }
  __syncthreads();
  const float total = kWeighted && p.normalize ? normalize_weights(rows, choices, weights) : 0.f;

  for (int first = start; first < chunks; first += shape.slabs * kChunks * threads) {
    if (first > start) read(p.x.data, token, first, x);
    for (int k = 0; k < choices; ++k) {
      const int64_t row = rows[k];
      if (row < 0) continue;
      Vector other[kChunks];
      if (kWeighted && p.dot_rows) read(p.dot_rows, row, first, other);
      for (int j = 0, chunk = first + threadIdx.x; j < kChunks; ++j, chunk += threads) {
        Vector value = x[j];
        if constexpr (kWeighted) value = Vector::of([&](int i) { return weights[k] * x[j][i]; });
        if (chunk < chunks && (!kWeighted || p.rows)) value.write(p.rows, row * chunks + chunk);
      }
      if constexpr (kWeighted) {
        if (!p.dot_rows) continue;
        float dot = 0.f;
        for (int j = 0; j < kChunks; ++j) {
          for (int i = 0; i < kSize; ++i) dot += x[j][i] * other[j][i];
        }
        dot = warp_sum(dot);
        if (threadIdx.x % 32 == 0) warp_dots[k][threadIdx.x / 32] += dot;
      }
    }
  }

  if (kWeighted && p.dots.data) {
    __syncthreads();
    const auto dot_of = [&](int k) {
      float dot = 0.f;
      for (float part : warp_dots[k]) dot += part;
      return dot;
    };
    float mean = 0.f;
    for (int k = 0; total > 0.f && k < choices; ++k) {
      if (rows[k] >= 0) mean += weights[k] * dot_of(k);
    }
    for (int k = threadIdx.x; k < choices; k += threads) {
      const float dot = dot_of(k);
      store(p.dots, token * choices + k, total > 0.f && rows[k] >= 0 ? (dot - mean) / total : dot);
    }
  }
}

__global__ void invert_kernel(const InvertParams p) {
  const int64_t pair = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  await_earlier_kernels();
  if (pair < p.map.tokens * p.map.choices) p.record(pair);
}

// DRAM is fastest when few places are written at a time. So the launch asks for shared memory that
// it does not use, which limits a Hopper SM to writing about 48 slabs at once.
size_t occupancy_limit_bytes(const SpreadParams& p, int threads, const Gpu& gpu) {
  if (gpu.capability != 90 || threads < kThreads || p.map.choices < 4) return 0;
  return std::min(p.map.choices, 8) * 4 << 10;
}

// The sizes measured best on an H100 and an H200.
template <class T, int kSize, bool kWeighted, class Source>
Status launch_spread(const SpreadParams& p, const Source& source, const Gpu& gpu) {
  Shape shape{static_cast<int>(int64_t{p.width} * size_of(p.x.dtype) / (kSize * sizeof(T)))};
  const bool few = p.map.choices <= kFewChoices, streams = Chunk<T, kSize>::kWide && !kWeighted;
  const int threads_needed = ceil_div(shape.chunks, kChunks);
  const int most_threads = streams && few ? kMostThreads : kThreads;
  // One block sums a row's dot products, so that their order is fixed.
  const int most_slabs = p.dot_rows ? 1 : std::max(1, (1 << 30) / std::max(1, p.map.tokens));
  shape.slabs = std::min(ceil_div(threads_needed, most_threads), most_slabs);
  const int threads = std::min(most_threads, 32 * ceil_div(threads_needed, 32 * shape.slabs));
  if (streams)
    shape.bursts = Bursts::of(16ll * shape.chunks, few ? 1 : 4, 8 << 20, (few ? 2 : 1) << 20);
  const Grid grid{dim3(0u + p.map.tokens * shape.slabs + source.spare_blocks(p)), threads,
                  streams ? occupancy_limit_bytes(p, threads, gpu) : 0};
  return launch("row copy", spread_kernel<T, kSize, kWeighted, Source>, grid, gpu, p, shape,
                source);
}

bool is_aligned(const SpreadParams& p) {
  return rows_aligned(p.x.data, int64_t{p.width} * size_of(p.x.dtype)) && rows_aligned(p.rows, 0) &&
         rows_aligned(p.dot_rows, 0);
}

template <class Source>
Status copy_bytes(const SpreadParams& p, const Source& source, const Gpu& gpu) {
  if (is_aligned(p)) return launch_spread<uint32_t, 4, false>(p, source, gpu);
  return size_of(p.x.dtype) == 1 ? launch_spread<uint8_t, 1, false>(p, source, gpu)
                                 : launch_spread<uint16_t, 1, false>(p, source, gpu);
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
  return status.ok() ? copy_bytes(p.copy, SortedRows{p.plan, SortedRuns(p.plan)}, gpu) : status;
}

Status run(const InvertParams& params, const Gpu& gpu) {
  const int blocks = std::max(1, ceil_div(params.map.tokens * params.map.choices, kThreads));
  return launch("row copy", invert_kernel, {dim3(blocks), kThreads}, gpu, params);
}

}  // namespace paddle_moe
