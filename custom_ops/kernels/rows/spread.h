// The row copy: rows[row of (t,k)] = weights[t,k] · x[t]. It is the transpose of combine.h's sum,
// so each is the other's gradient. No two pairs may share a row.
#pragma once

#include "kernels/common/target.h"
#include "kernels/routing/plan.h"
#include "kernels/rows/row_map.h"

namespace paddle_moe {

struct SpreadParams {
  Floats x;  // [T,width]. The launch before must be ours, and must not write it: it is read early.
  RowMap map;
  void* rows = nullptr;  // [any,width], like x; it may be absent if only `dots` are wanted
  int width = 0;

  Floats weights;                  // [T,K]; if absent, bytes are copied as they are
  const void* dot_rows = nullptr;  // like `rows`; with `weights`, optional:
  MutableFloats dots;              // [T,K], ⟨x[t], dot_rows[row]⟩, or 0 for a dropped pair
  // The transpose of a sum with CombineParams::normalize. The copy uses the divided weights, and
  // `dots` become the gradient of the undivided ones.
  bool normalize = false;

  // If this is given, rows that belong to no pair are zeroed. The entries of such rows may hold
  // anything, because an entry is trusted only if the map leads from its pair back to its row.
  const int32_t* row_pairs = nullptr;  // [row_count()], t·K + k

  // The elements between the end of a row and the start of the next, in x and in `rows`.
  int x_gap = 0, row_gap = 0;

  int64_t x_stride() const { return int64_t{width} + x_gap; }
  int64_t row_stride() const { return int64_t{width} + row_gap; }

  // What the launch before should prefetch, so that the memory works while it plans.
  Bytes first_rows() const {
    const int64_t size = int64_t{map.tokens} * width * size_of(x.dtype);
    if (!rows_aligned(x.data, size)) return {};
    return {x.data,
            static_cast<int>(lesser<int64_t>(size, (map.choices <= kFewChoices ? 2 : 6) << 20))};
  }

  MOE_HOST_DEVICE int row_count() const { return map.experts ? map.experts * map.rows : map.rows; }

  MOE_HOST_DEVICE bool is_spare(int row) const {
    const int pair = row_pairs[row];
    return pair < 0 || pair >= map.tokens * map.choices ||
           map.row(pair / map.choices, pair % map.choices) != row;
  }
};

// Writes SpreadParams::row_pairs for a map that no plan came with.
struct InvertParams {
  RowMap map;
  int32_t* row_pairs;

  MOE_HOST_DEVICE void record(int pair) const {
    const int row = map.row(pair / map.choices, pair % map.choices);
    if (row >= 0) row_pairs[row] = pair;
  }
};

// A plan, and the unweighted copy whose map is that plan's `positions`. Of the plan's optional
// outputs only `counts` is written. Unless the layout is masked, rows past the last become zero.
struct SortParams {
  PlanParams plan;  // with SortedRuns::scratch_size() of scratch
  SpreadParams copy;
};

Status run(const SortParams& params, const Cpu& cpu);
Status run(const SortParams& params, const Gpu& gpu);
Status run(const SpreadParams& params, const Cpu& cpu);
Status run(const SpreadParams& params, const Gpu& gpu);
Status run(const InvertParams& params, const Cpu& cpu);
Status run(const InvertParams& params, const Gpu& gpu);

}  // namespace paddle_moe
