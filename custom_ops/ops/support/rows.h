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

// Copies each row of x [T,H] to its pairs' rows in a new tensor of `shape`.
inline Tensor spread_rows(const Device& device, const Tensor& x, SpreadParams params,
                          const Shape& shape) {
  const Tensor rows = device.empty(shape, x.dtype());
  params.rows = address(rows);
  params.width = shape.back();
  if (params.map.tokens > 0 || (params.row_pairs && params.map.rows > 0)) device.launch(params);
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

// Under PADDLE_MOE_CHECK, raises where the weighted sum would mark a token with NaN.
inline void check_positions(const char* name, RowMap map, const Tensor& positions,
                            const Tensor& expert_ids = {}) {
  if (!checks_device_faults()) return;
  const Tensor host_positions = on_host(positions),
               host_ids = expert_ids.defined() ? on_host(expert_ids) : Tensor();
  map.positions = integers(host_positions);
  if (host_ids.defined()) map.expert_ids = integers(host_ids);
  for (int token = 0; token < map.tokens; ++token) {
    for (int k = 0; k < map.choices; ++k) {
      if (map.row(token, k) != kBadRow) continue;
      refuse(name, " must be below ", map.rows, ", got ", map.positions[map.index(token, k)],
             " for token ", token);
    }
  }
}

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
