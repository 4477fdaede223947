// The grouped GEMM on rows that the caller has grouped: adjacent, or in the masked layout.
// int options: trans_b, activation
#pragma once

#include "kernels/routing/segments.h"
#include "ops/support/experts.h"
#include "ops/support/register.h"

namespace paddle_moe {

// Counts may be on either device. The host checks them whenever that costs no wait.
inline Tensor checked_counts(const Device& device, const Tensor& counts, SegmentParams plan) {
  check_integers("counts", counts);
  check_shape("counts", counts, {plan.experts}, "[E]");
  if (device.is_gpu() && !counts.is_cpu()) {
    device.check_here("counts", counts);
    if (!checks_device_faults()) return counts;
  }
  const Tensor host_counts = on_host(counts);
  plan.given_counts = integers(host_counts);
  check(check_counts(plan));
  if (!device.is_gpu()) return host_counts;
  return counts.is_cpu() ? counts.copy_to(device.place(), false) : counts;
}

inline Shape grouped_gemm_shape(const Shape& x, const Shape& w, const IntOptions& ints) {
  const int64_t columns = axis(w, option(ints, 0, 0) ? 1 : 2);
  return with_last(x, columns > 0 && is_gated(activation_option(ints, 1)) ? columns / 2 : columns);
}

inline Tensor run_grouped_gemm(const Tensor& x, const Tensor& w, const Tensor& given_counts,
                               const OptionalTensor& bias, const IntOptions& ints, bool masked) {
  const bool trans_b = option(ints, 0, 0);
  const Activation activation = activation_option(ints, 1);
  const Device device("x", x);
  check_floats("x", x);
  const auto [rows, depth] = check_rank("x", x, masked ? 3 : 2, masked ? "[E, M, P]" : "[M, P]");
  const char* w_layout = trans_b ? "[E, N, P]" : "[E, P, N]";
  check_like_x(device, "w", w, x);
  check_weight_rank("w", w, 3, w_layout);
  const int64_t experts = (masked ? x : w).shape()[0], columns = w.shape()[trans_b ? 1 : 2];
  check_range("the number of experts", experts, 1, kMaxExperts);
  check_shape("w", w, {experts, trans_b ? columns : depth, trans_b ? depth : columns}, w_layout);
  if (is_gated(activation) && columns % 2 != 0) {
    refuse("w must have an even N for a gated activation, got ", columns);
  }
  check_bias(device, "bias", bias, x, experts, columns);
  SegmentParams plan{
      {}, static_cast<int>(experts), rows, masked ? static_cast<int>(x.shape()[1]) : -1};
  const Tensor counts = checked_counts(device, given_counts, plan);

  Tensor y = device.empty(grouped_gemm_shape(x.shape(), w.shape(), ints), x.dtype());
  if (rows == 0) return y;
  const Tensor storage =
      allocate(device, {{&plan.starts, experts}, {&plan.counts, experts}, {&plan.tile_counter, 1}});
  plan.given_counts = integers(counts);
  plan.out = writable(y);
  plan.width = y.shape().back();
  device.launch(plan);
  device.launch(GemmParams{floats(x), nullptr, floats(w), trans_b, floats(bias), activation,
                           plan.out, Segments{plan.starts, plan.counts, plan.experts, rows},
                           plan.tile_counter, depth, plan.width});
  return y;
}

}  // namespace paddle_moe
