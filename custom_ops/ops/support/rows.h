// The row copy and the weighted sum, for the permute, scatter and masked families.
#pragma once

#include "kernels/rows/combine.h"
#include "kernels/rows/spread.h"
#include "ops/support/plan.h"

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
inline int64_t leading_size(const Shape& pairs) {
  int64_t tokens = 1;
  for (size_t i = 0; i + 1 < pairs.size(); ++i) tokens = product(tokens, pairs[i]);
  return tokens;
}

// Copies each row of x [T,H] to its pairs' rows in a new tensor of `shape`.
inline Tensor spread_rows(const Device& device, const Tensor& x, SpreadParams params,
                          const Shape& shape) {
  const Tensor rows = device.empty(shape, x.dtype());
  params.rows = address(rows);
  params.width = shape.back();
  if (params.map.tokens > 0 || (params.row_pairs && params.row_count() > 0)) device.launch(params);
  return rows;
}

// The same with the plan that gives the map, whose scratch this provides.
inline Tensor sort_rows(const Device& device, const Tensor& x, SortParams params,
                        const Shape& shape) {
  const Tensor rows = device.empty(shape, x.dtype());
  const Tensor storage =
      allocate(device, {{&params.plan.scratch, SortedRuns::scratch_size(params.plan)}});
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

// A weighted sum of rows [..., H] whose arguments have been checked, and its gradient.
struct RowSum {
  Tensor rows;
  CombineParams params;
  const char* positions_name;
  Tensor positions, expert_ids;  // behind params.map; the latter only in the masked layout

  Tensor forward(const Device& device) const {
    check_positions(false);
    return sum_rows(device, rows, params);
  }

  // Returns the gradient of the rows, then that of `weights` if the sum has any.
  std::vector<Tensor> backward(const Device& device, const Tensor& dy,
                               const Tensor& weights = {}) const {
    check_gradient(device, dy, {params.map.tokens, last_size(rows)}, rows.dtype(), "dy", "[T, H]");
    check_positions(true);
    SpreadParams copy{{address(dy), params.rows.dtype}, params.map};
    InvertParams inverse{params.map};
    const Tensor storage = allocate(device, {{&inverse.row_pairs, copy.row_count()}});
    device.launch(inverse);
    copy.row_pairs = inverse.row_pairs;
    if (!weights.defined()) return {spread_rows(device, dy, copy, rows.shape())};
    Tensor d_weights = device.empty(weights.shape(), weights.dtype());
    copy.weights = params.weights;
    copy.normalize = params.normalize;
    copy.dot_rows = params.rows.data;
    copy.dots = writable(d_weights);
    return {spread_rows(device, dy, copy, rows.shape()), d_weights};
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

}  // namespace paddle_moe
