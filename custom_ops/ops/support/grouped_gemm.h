// The grouped GEMM on rows that the caller has grouped: adjacent, or in the masked layout.
// int options: trans_b, activation
#pragma once

#include "kernels/routing/segments.h"
#include "ops/support/experts.h"
#include "ops/support/products_grad.h"
#include "ops/support/training.h"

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

// The plan of x [M,P], or [E,M,P] in the masked layout. It also clears the spare rows of `out`.
class GivenPlan {
 public:
  GivenPlan(const Device& device, const Tensor& x, const Tensor& given_counts, int experts)
      : params_{{},
                experts,
                every_token(x).rows,
                x.shape().size() == 3 ? static_cast<int>(x.shape()[1]) : -1},
        counts_(checked_counts(device, given_counts, params_)),
        storage_(allocate(
            device,
            {{&params_.starts, experts}, {&params_.counts, experts}, {&params_.tile_counter, 1}})) {
    params_.given_counts = integers(counts_);
  }

  // Each GEMM needs a run of its own before it. `out` may be undefined.
  Rows run(const Device& device, Tensor out, bool zero_masked = false) const {
    SegmentParams params = params_;
    if (out.defined()) params.out = writable(out), params.width = out.shape().back();
    params.zero_masked = zero_masked;
    device.launch(params);
    return {{params.starts, params.counts, params.experts, params.rows},
            nullptr,
            nullptr,
            params.tile_counter};
  }

 private:
  SegmentParams params_;
  Tensor counts_, storage_;
};

// Writes activation(x · w + bias) to y.
inline void multiply_rows(const Device& device, const GivenPlan& plan, const Tensor& x,
                          const Tensor& w, bool trans_b, const OptionalTensor& bias,
                          Activation activation, Tensor& y) {
  if (x.numel() == 0) return;
  const Rows rows = plan.run(device, y);
  device.launch(GemmParams{floats(x), nullptr, unquantized(floats(w), trans_b), floats(bias),
                           activation, writable(y), rows.segments, rows.tile_counters,
                           RowsOf{x}.width(), RowsOf{y}.width()});
}

inline Shape grouped_gemm_shape(const Shape& x, const Shape& w, const IntOptions& ints) {
  const int64_t columns = axis(w, option(ints, 0, 0) ? 1 : 2);
  return with_last(x, columns > 0 && is_gated(activation_option(ints, 1)) ? columns / 2 : columns);
}

inline void check_halves(int64_t columns, Activation activation) {
  if (is_gated(activation) && columns % 2 != 0) {
    refuse("w must have an even N for a gated activation, got ", columns);
  }
}

inline Tensor run_grouped_gemm(const Tensor& x, const Tensor& w, const Tensor& given_counts,
                               const OptionalTensor& bias, const IntOptions& ints,
                               const FloatOptions& reals, bool masked) {
  const bool trans_b = option(ints, 0, 0);
  const Activation activation = activation_option(ints, 1, reals);
  const Device device("x", x);
  check_floats("x", x);
  const int shape_k = check_rank("x", x, masked ? 3 : 2, masked ? "[E, M, P]" : "[M, P]").width;
  const char* w_layout = trans_b ? "[E, N, P]" : "[E, P, N]";
  check_like_x(device, "w", w, x);
  check_weight_rank("w", w, 3, w_layout);
  const int64_t experts = (masked ? x : w).shape()[0], columns = w.shape()[trans_b ? 1 : 2];
  check_range("the number of experts", experts, 1, kMaxExperts);
  check_shape("w", w, {experts, trans_b ? columns : shape_k, trans_b ? shape_k : columns},
              w_layout);
  check_halves(columns, activation);
  check_bias(device, "bias", bias, x, experts, columns);
  const GivenPlan plan(device, x, given_counts, experts);
  Tensor y = device.empty(grouped_gemm_shape(x.shape(), w.shape(), ints), x.dtype());
  multiply_rows(device, plan, x, w, trans_b, bias, activation, y);
  return y;
}

}  // namespace paddle_moe
