// The step "plan": which rows each expert owns, and which row each pair has.
#pragma once

#include <cmath>

#include "kernels/routing/plan.h"
#include "moe/combine.h"
#include "moe/routing.h"

namespace paddle_moe {

// A plan with its inputs set.
inline PlanParams plan_of(const Tensor& expert_ids, int experts) {
  return {integers(expert_ids), static_cast<int>(expert_ids.numel()),
          static_cast<int>(last_size(expert_ids)), experts};
}

// ⌈factor · count / experts⌉, up to `count`.
inline int capacity_of(double factor, int count, int experts) {
  // The factor was rounded to float32, which must not turn 1.1 · 100 / 10 into 12.
  return lesser<double>(std::ceil(factor * count / experts * (1 - 0x1p-23)), count);
}

struct RowLimits {
  float capacity_factor = 0;  // if positive, an expert keeps only its first capacity_of() pairs
  int most_rows = INT32_MAX;  // a known bound on the pairs that have an expert
  int capacity = 0;           // if positive, it takes the place of capacity_of()

  bool drops() const { return capacity_factor > 0 || capacity > 0; }

  void check(const Device& device) const {
    if (drops() && device.is_batch_invariant()) {
      refuse("batch_invariant cannot be used with capacity_factor, since the other tokens then ",
             "decide whether a pair is dropped");
    }
  }
};

// What the GEMMs need of a plan. A dense GEMM has only `segments`.
struct Rows {
  Segments segments;
  const int32_t* tokens = nullptr;
  const float* weights = nullptr;
  int32_t* tile_counters = nullptr;
  int32_t* finished_rows = nullptr;  // for one GEMM
  RowMap map;
  Floats input_weights;  // [T,K]; if given, they multiply the rows of x

  int32_t* tile_counter(int index) const { return tile_counters ? tile_counters + index : nullptr; }
};

// What the GEMMs do with the routing weights: nothing, or `weights` or `input_weights` above.
enum class Weighing { kNone, kRows, kInputs };

// Plans the choices, and owns the arrays that `rows` points to.
class ExpertPlan {
 public:
  ExpertPlan(const Device& device, const Choices& choices, int experts, const RowLimits& limits,
             Weighing weighing) {
    const bool with_weights = weighing == Weighing::kRows;
    PlanParams plan = plan_of(choices.expert_ids, experts);
    int64_t most = lesser(plan.pairs, limits.most_rows);
    Tensor kept_ids;
    if (limits.drops()) {
      const int capacity = limits.capacity > 0
                               ? limits.capacity
                               : capacity_of(limits.capacity_factor, plan.pairs, experts);
      most = lesser(most, int64_t{capacity} * experts);
      kept_ids = drop_overflow(device, plan, capacity);
      plan.expert_ids = integers(kept_ids);
    }
    int32_t* weight_words;
    storage_ = device.int32_arrays({{&plan.positions, plan.pairs},
                                    {&plan.row_tokens, most},
                                    {&weight_words, with_weights ? most : 0},
                                    {&plan.starts, experts},
                                    {&plan.counts, experts},
                                    {&plan.tile_counters, kTileCounters},
                                    {&plan.finished_rows, experts},
                                    {&plan.scratch, plan.scratch_size()}});
    if (with_weights) plan.row_weights = reinterpret_cast<float*>(weight_words);
    plan.weights = floats(choices.weights);
    device.launch(plan);
    rows = {{plan.starts, plan.counts, experts, static_cast<int>(most)},
            plan.row_tokens,
            plan.row_weights,
            plan.tile_counters,
            plan.finished_rows,
            {{plan.positions}, plan.pairs / plan.top_k, plan.top_k},
            weighing == Weighing::kInputs ? plan.weights : Floats{}};
  }

  Rows rows;

 private:
  // The ids, with −1 for each expert's pairs past its capacity.
  static Tensor drop_overflow(const Device& device, PlanParams plan, int capacity) {
    const Tensor kept_ids = device.empty({plan.pairs}, DataType::INT32);
    const Tensor storage =
        device.int32_arrays({{&plan.positions, plan.pairs}, {&plan.scratch, plan.scratch_size()}});
    plan.within_expert = true;
    plan.limit = capacity;
    plan.kept_ids = int32s(kept_ids);
    device.launch(plan);
    return kept_ids;
  }

  Tensor storage_;
};

// A matrix [any,width] as a GEMM reads it. The plan's row r is row_tokens[r], or r if that is
// absent.
struct RowsOf {
  Tensor matrix;
  const int32_t* row_tokens = nullptr;

  int width() const { return last_size(matrix); }
};

// Whether a sorted copy of x's rows costs less than gathering them. On Hopper, gathering takes a
// tenth of the tensor cores' time, and a copy about 100 / I of it. A quantised copy is half the
// size and needs no launch of its own, but it only adds traffic where experts have few rows.
inline bool sorts_rows(const Device& device, const Rows& rows, int intermediate,
                       bool is_quantized) {
  const bool pays = is_quantized ? intermediate >= 1536 && rows.segments.mean_rows() >= 128
                                 : intermediate >= 4096;
  return pays && rows.tokens && rows.map.choices <= kMaxChoices && allows_hopper(device.target());
}

// The rows of x or dy for the expert GEMMs: gathered by token, or from a sorted copy. The launch
// before must be ours, and must not write x.
inline RowsOf rows_for_gemm(const Device& device, const Tensor& x, const Rows& rows,
                            int intermediate) {
  if (!sorts_rows(device, rows, intermediate, false)) return {x, rows.tokens};
  return {spread_rows(device, x, {floats(x), rows.map}, {rows.segments.rows, last_size(x)})};
}

// The same for x alone, which may have to be weighted.
inline RowsOf input_rows(const Device& device, const Tensor& x, const Rows& rows,
                         int intermediate) {
  if (!rows.input_weights.data) return rows_for_gemm(device, x, rows, intermediate);
  SpreadParams copy{floats(x), rows.map};
  copy.weights = rows.input_weights;
  return {spread_rows(device, x, copy, {rows.segments.rows, last_size(x)})};
}

}  // namespace paddle_moe
