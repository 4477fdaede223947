// The step "combine", and plain sums as a case of it.
#pragma once

#include "kernels/rows/combine.h"
#include "ops/support/device.h"

namespace paddle_moe {

// What is added to each token: a shared expert's output, or x. Either tensor may be undefined.
struct Addend {
  Tensor rows, gate_logits;
};

// Completes `params`, which describes the rows to sum, and runs it into y, which it returns.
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
  CombineParams params{a.defined() ? floats(a) : Floats{}};
  params.map.choices = a.defined();
  return combine_into(device, device.empty(shape, dtype), params, {b});
}

}  // namespace paddle_moe
