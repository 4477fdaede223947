// The step "combine", plain sums as a case of it, and its transpose, the row copy.
#pragma once

#include "binding/device.h"
#include "kernels/rows/combine.h"
#include "kernels/rows/spread.h"

namespace paddle_moe {

// What is added to each token: a shared expert's output, or x. Either tensor may be undefined.
struct Addend {
  Tensor rows, gate_logits;
};

// Writes the sum to y, and returns y. `params` need only describe the rows to sum.
inline Tensor combine_into(const Device& device, Tensor y, CombineParams params,
                           const Addend& addend) {
  if (y.numel() == 0) return y;
  params.extra = addend.rows.defined() ? addend.rows.data() : nullptr;
  params.extra_logits = addend.gate_logits.defined() ? addend.gate_logits.data<float>() : nullptr;
  params.out = writable(y);
  params.width = last_size(y);
  if (!params.rows.data) params.rows.dtype = params.out.dtype;
  params.map.tokens = y.numel() / params.width;
  device.launch(params);
  return y;
}

// Returns a tensor like x.
inline Tensor combine(const Device& device, const Tensor& x, const CombineParams& params,
                      const Addend& addend) {
  return combine_into(device, device.empty_like(x), params, addend);
}

// a + b. With no b it converts a, and with neither it is zero.
inline Tensor sum_as(const Device& device, const Shape& shape, DataType dtype, const Tensor& a,
                     const Tensor& b = {}) {
  CombineParams params{floats(a)};
  params.map.choices = a.defined();
  return combine_into(device, device.empty(shape, dtype), params, {b});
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

// The same, with zeros in the rows that belong to no pair.
inline Tensor spread_with_zeros(const Device& device, const Tensor& x, SpreadParams params,
                                const Shape& shape) {
  InvertParams inverse{params.map};
  const Tensor storage = device.int32_arrays({{&inverse.row_pairs, params.row_count()}});
  device.launch(inverse);
  params.row_pairs = inverse.row_pairs;
  return spread_rows(device, x, params, shape);
}

}  // namespace paddle_moe
