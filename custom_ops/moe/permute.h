// Sorts rows by expert and sums them back, for callers that run the experts themselves. The
// permute, scatter and masked families differ only in how they index the rows.
#pragma once

#include "kernels/routing/segments.h"
#include "moe/plan.h"

namespace paddle_moe {

// Rows may also be FP8: in Paddle 3's dtypes, or as uint8 with the format given as an option.
enum class Fp8Format { kNone, kE4m3, kE5m2 };

inline DType row_dtype(const char* name, const Tensor& rows, Fp8Format format = Fp8Format::kNone) {
  const std::string dtype = phi::DataTypeToString(rows.dtype());  // Paddle 2.6 lacks the constants
  if (format != Fp8Format::kNone)
    check_dtype(name, rows, {DataType::UINT8}, " when fp8_format is given");
  if (format == Fp8Format::kE4m3 || dtype == "float8_e4m3fn") return DType::kFloat8E4m3;
  if (format == Fp8Format::kE5m2 || dtype == "float8_e5m2") return DType::kFloat8E5m2;
  check_dtype(name, rows, {DataType::FLOAT32, DataType::FLOAT16, DataType::BFLOAT16}, " or FP8");
  return kernel_dtype(rows.dtype());
}

// A copy does not need to know the format of bytes.
inline Floats copied_rows(const char* name, const Tensor& rows) {
  return {
      address(rows),
      row_dtype(name, rows, rows.dtype() == DataType::UINT8 ? Fp8Format::kE4m3 : Fp8Format::kNone)};
}

// T, from the shape [..., K] of a tensor of pairs; −1 if a size is unknown.
inline int64_t tokens_of(const Shape& pairs) {
  int64_t tokens = 1;
  for (size_t i = 0; i + 1 < pairs.size(); ++i) tokens = times(tokens, pairs[i]);
  return tokens;
}

// Plans, and copies each row of x [T,H] to its pairs' rows in a new tensor of `shape`.
inline Tensor sort_rows(const Device& device, const Tensor& x, SortParams params,
                        const Shape& shape) {
  const Tensor rows = device.empty(shape, x.dtype());
  const Tensor storage =
      device.int32_arrays({{&params.plan.scratch, SortedRuns::scratch_size(params.plan)}});
  params.copy.rows = address(rows);
  params.copy.width = shape.back();
  device.launch(params);
  return rows;
}

// Sums each token's rows into a new tensor [T,H].
inline Tensor sum_rows(const Device& device, const Tensor& rows, CombineParams params) {
  params.width = rows.shape().back();
  const Tensor out = device.empty({params.map.tokens, params.width}, rows.dtype());
  params.out = {address(out), params.rows.dtype};
  if (params.map.tokens > 0) device.launch(params);
  return out;
}

// The gradient of a row copy, which sums the rows that `map` gives each token.
inline Tensor copy_gradient(const Device& device, const char* name, const Tensor& dy,
                            const RowMap& map) {
  return sum_rows(device, dy, {{address(dy), row_dtype(name, dy)}, map});
}

// A weighted sum of rows [..., H] whose arguments have been checked, and its gradient.
struct RowSum {
  Tensor rows;
  CombineParams params;
  const char* positions_name;
  Tensor positions, expert_ids;  // params.map points into them; only the masked layout has ids

  Tensor forward(const Device& device) const {
    check_positions(false);
    return sum_rows(device, rows, params);
  }

  // Returns the gradient of the rows, then that of `weights` if the sum has any.
  Tensors backward(const Device& device, const Tensor& dy, const Tensor& weights = {}) const {
    check_gradient(device, dy, {params.map.tokens, last_size(rows)}, rows.dtype(), "dy", "[T, H]");
    check_positions(true);
    SpreadParams copy{{address(dy), params.rows.dtype}, params.map};
    if (!weights.defined()) return {spread_with_zeros(device, dy, copy, rows.shape())};
    Tensor d_weights = device.empty(weights.shape(), weights.dtype());
    copy.weights = params.weights;
    copy.normalize = params.normalize;
    copy.dot_rows = params.rows.data;
    copy.dots = writable(d_weights);
    return {spread_with_zeros(device, dy, copy, rows.shape()), d_weights};
  }

  // Under PADDLE_MOE_CHECK, raises where the sum would mark a token with NaN, or where its gradient
  // would lose a term because two pairs share a row.
  void check_positions(bool for_gradient) const {
    if (!checks_device_faults()) return;
    const Tensor host_positions = on_host(positions),
                 host_ids = expert_ids.defined() ? on_host(expert_ids) : Tensor();
    RowMap map = params.map;
    map.positions = integers(host_positions);
    if (host_ids.defined()) map.expert_ids = integers(host_ids);
    std::vector<bool> taken(for_gradient ? rows.numel() / rows.shape().back() : 0);
    for (int token = 0; token < map.tokens; ++token) {
      for (int k = 0; k < map.choices; ++k) {
        const int row = map.row(token, k);
        const int64_t given = map.positions[map.index(token, k)];
        if (row == kBadRow) {
          refuse(positions_name, " must be below ", map.rows, ", got ", given, " for token ",
                 token);
        }
        if (row < 0 || !for_gradient) continue;
        if (taken[row]) {
          refuse(positions_name, " must name no row twice for the gradient, got ", given,
                 " again for token ", token);
        }
        taken[row] = true;
      }
    }
  }
};

// Under PADDLE_MOE_CHECK, raises if a pair has an expert but got position −1.
inline void check_none_dropped(const Tensor& expert_ids, int experts, const Tensor& positions,
                               const char* reason) {
  if (!checks_device_faults()) return;
  const Tensor host_ids = on_host(expert_ids), host_positions = on_host(positions);
  const PlanParams plan = plan_of(host_ids, experts);
  for (int pair = 0; pair < plan.pairs; ++pair) {
    if (plan.expert_of(pair) < 0 || integers(host_positions)[pair] >= 0) continue;
    refuse("token ", pair / plan.top_k, " got no row of expert ", plan.expert_of(pair), ": ",
           reason);
  }
}

// The permute family. Its map is [K·T], with the choice as the slower axis.

inline int64_t choices_of(const Shape& indices) {
  return indices.size() == 1 ? 1 : axis(indices, 1);
}

// Returns the rows and the map. There are `row_count` rows if that is positive, and otherwise T·K.
inline Tensors permute_rows(const Device& device, const Tensor& x, const Tensor& indices,
                            int row_count) {
  SpreadParams copy{copied_rows("input_act", x)};
  const auto [tokens, width] = check_rank("input_act", x, 2, "[T, H]");
  device.check_here("indices", indices);
  check_integers("indices", indices);
  const int64_t top_k = choices_of(indices.shape());
  if (indices.shape() != Shape{tokens})
    check_shape("indices", indices, {tokens, top_k}, "[T] or [T, K]");
  check_range("K, the last axis of indices,", top_k, 1, kMaxChoices);
  check_pairs(tokens, top_k);

  PlanParams plan = plan_of(indices, kMaxExperts);
  const Tensor map = device.empty({plan.pairs}, DataType::INT32);
  plan.top_k = top_k;
  plan.positions = int32s(map);
  plan.choice_major = true;
  plan.limit = row_count > 0 ? row_count : plan.pairs;
  copy.map = {integers(map), tokens, plan.top_k, plan.limit, true};
  return {sort_rows(device, x, {plan, copy}, {plan.limit, width}), map};
}

// `given_top_k` counts only if there are no probs.
inline RowSum permuted_sum(const Device& device, const Tensor& x, const Tensor& row_id_map,
                           const Tensor& probs, Fp8Format format, int given_top_k = 0) {
  const bool weighted = probs.defined();
  const Floats rows{address(x), row_dtype("input_act", x, format)};
  const int row_count = check_rank("input_act", x, 2, "[R, H]").rows;
  device.check_here("row_id_map", row_id_map);
  check_integers("row_id_map", row_id_map);
  const int64_t top_k = weighted ? check_rank("probs", probs, 2, "[T, K]").width : given_top_k;
  check_range(weighted ? "K, the last axis of probs," : "top_k", top_k, 1, kMaxChoices);
  const int64_t tokens = weighted ? probs.shape()[0] : ceil_div(row_id_map.numel(), top_k);
  check_pairs(tokens, top_k);
  check_shape("row_id_map", row_id_map, {tokens * top_k}, "[K·T]");
  if (weighted) check_pair_weights(device, "probs", probs, probs.shape());
  const RowMap map{integers(row_id_map), static_cast<int>(tokens), static_cast<int>(top_k),
                   row_count, true};
  return {x, {rows, map, floats(probs)}, "row_id_map", row_id_map};
}

// The scatter family. A pair's row is its expert's first row plus its offset.

// Returns each expert's count, and each pair's offset within its expert.
inline std::pair<Tensor, Tensor> counts_and_offsets(const Device& device, const Tensor& expert_ids,
                                                    int experts) {
  PlanParams plan = plan_of(expert_ids, experts);
  const Tensor counts = device.empty({plan.experts}, DataType::INT32);
  const Tensor offsets = device.empty(expert_ids.shape(), DataType::INT32);
  const Tensor storage = device.int32_arrays({{&plan.scratch, plan.scratch_size()}});
  plan.counts = int32s(counts);
  plan.positions = int32s(offsets);
  plan.within_expert = true;
  device.launch(plan);
  return {counts, offsets};
}

// Returns the rows, the running sum of the counts, and each pair's row.
inline Tensors scatter_rows(const Device& device, const Tensor& x, const Tensor& counts,
                            const Tensor& assignments, const Tensor& offsets) {
  const Floats source = copied_rows("activations", x);
  const auto [tokens, width] = check_rank("activations", x, 2, "[T, H]");
  device.check_here("expert_counts", counts);
  check_integers("expert_counts", counts);
  check_weight_rank("expert_counts", counts, 1, "[E]");
  const int experts = counts.numel();
  check_range("the number of experts", experts, 1, kMaxExperts);
  const int top_k = check_pair_integers(device, "assignments", assignments, tokens).width;
  check_pair_integers(device, "offsets", offsets, tokens);
  check_shape("offsets", offsets, assignments.shape(), "[T, K]");

  Tensor ends = device.empty({experts}, DataType::INT64);
  const Tensor slots = device.empty(assignments.shape(), DataType::INT32);
  const SpreadParams copy{source, {integers(slots), tokens, top_k}, nullptr, width};
  device.launch(SlotParams{integers(counts), integers(assignments), integers(offsets),
                           ends.data<int64_t>(), int32s(slots), tokens * top_k, experts,
                           copy.first_rows()});
  const Tensor rows = spread_rows(device, x, copy, {tokens * top_k, width});
  check_none_dropped(assignments, experts, slots,
                     "its offset is outside expert_counts, or they sum past T·K");
  return {rows, ends, slots};
}

inline RowSum scattered_sum(const Device& device, const Tensor& x, const Tensor& scores,
                            const Tensor& slots, bool normalize) {
  const Floats rows{address(x), row_dtype("moe_output", x)};
  const int row_count = check_rank("moe_output", x, 2, "[R, H]").rows;
  check_rank("mapped_slots", slots, 2, "[T, K]");
  const auto [tokens, top_k] = check_pair_integers(device, "mapped_slots", slots, kAnyTokens);
  check_pair_weights(device, "scores", scores, slots.shape());
  const RowMap map{integers(slots), tokens, top_k, row_count};
  return {x, {rows, map, floats(scores), normalize}, "mapped_slots", slots};
}

// The masked family. Each expert has `capacity` rows, and a pair's position counts within them.

inline RowMap masked_map(const Tensor& expert_ids, const Tensor& positions, int experts,
                         int capacity) {
  const auto [tokens, top_k] = check_matrix("topk_idx", expert_ids);
  return {integers(positions), tokens, top_k, capacity, false, integers(expert_ids), experts};
}

// Returns the rows [E,capacity,H], each expert's count, and each pair's position.
inline Tensors masked_rows(const Device& device, const Tensor& x, const Tensor& expert_ids,
                           int experts, int capacity) {
  const Floats source = copied_rows("x", x);
  const auto [tokens, width] = check_rank("x", x, 2, "[T, H]");
  check_range("num_experts", experts, 1, kMaxExperts);
  check_range("max_tokens_per_expert", capacity, 0, INT32_MAX / experts);
  check_pair_integers(device, "topk_idx", expert_ids, tokens);

  PlanParams plan = plan_of(expert_ids, experts);
  const Tensor counts = device.empty({experts}, DataType::INT32);
  const Tensor positions = device.empty(expert_ids.shape(), DataType::INT32);
  plan.counts = int32s(counts);
  plan.positions = int32s(positions);
  plan.within_expert = true;
  plan.limit = capacity;
  const RowMap map = masked_map(expert_ids, positions, experts, capacity);
  const Tensor rows = sort_rows(device, x, {plan, {source, map}}, {experts, capacity, width});
  check_none_dropped(expert_ids, experts, positions, "max_tokens_per_expert is too small");
  return {rows, counts, positions};
}

inline RowSum masked_sum(const Device& device, const Tensor& x, const Tensor& positions,
                         const Tensor& expert_ids, const Tensor& weights) {
  const char* positions_name = "permute_indices_per_token";
  const Floats rows{address(x), row_dtype("ffn_out", x)};
  check_rank("ffn_out", x, 3, "[E, M, H]");
  check_range("the number of experts", x.shape()[0], 1, kMaxExperts);
  check_rank("topk_idx", expert_ids, 2, "[T, K]");
  const int tokens = check_pair_integers(device, "topk_idx", expert_ids, kAnyTokens).rows;
  check_pair_integers(device, positions_name, positions, tokens);
  check_shape(positions_name, positions, expert_ids.shape(), "[T, K]");
  check_pair_weights(device, "topk_weights", weights, expert_ids.shape());
  const RowMap map = masked_map(expert_ids, positions, x.dims()[0], x.dims()[1]);
  return {x, {rows, map, floats(weights)}, positions_name, positions, expert_ids};
}

}  // namespace paddle_moe
