// The grouped GEMM on rows that the caller has grouped by expert: adjacent, or in the masked
// layout.
#pragma once

#include "kernels/routing/segments.h"
#include "moe/gemm_grad.h"
#include "moe/quantize.h"

namespace paddle_moe {

// Counts may be on either device. By default the host does not wait for a GPU to check them.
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
        storage_(device.int32_arrays(
            {{&params_.starts, experts}, {&params_.counts, experts}, {&params_.tile_counter, 1}})) {
    params_.given_counts = integers(counts_);
  }

  // Each GEMM needs its own call of this before it. `out` may be undefined.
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

inline Shape grouped_gemm_shape(const Shape& x, const Shape& w, bool trans_b,
                                Activation activation) {
  const int64_t columns = axis(w, trans_b ? 1 : 2);
  return with_last(x, columns > 0 && is_gated(activation) ? columns / 2 : columns);
}

inline void check_halves(int64_t columns, Activation activation) {
  if (is_gated(activation) && columns % 2 != 0) {
    refuse("w must have an even N for a gated activation, got ", columns);
  }
}

// Those that were not wanted are undefined.
struct GemmGradients {
  Tensor x, w, bias;
};

// y = activation(x · w + bias), with each row's own expert.
struct GroupedGemm {
  const Tensor &x, &w, &counts, &bias;
  bool trans_b;
  Activation activation;

  Tensor check_and_run(const Device& device, bool masked) const {
    check_floats("x", x);
    const int inputs = check_rank("x", x, masked ? 3 : 2, masked ? "[E, M, P]" : "[M, P]").width;
    const char* w_layout = trans_b ? "[E, N, P]" : "[E, P, N]";
    check_like_x(device, "w", w, x);
    check_weight_rank("w", w, 3, w_layout);
    const int64_t experts = (masked ? x : w).shape()[0], columns = w.shape()[trans_b ? 1 : 2];
    check_range("the number of experts", experts, 1, kMaxExperts);
    check_shape("w", w, {experts, trans_b ? columns : inputs, trans_b ? inputs : columns},
                w_layout);
    check_halves(columns, activation);
    check_bias(device, "bias", bias, x, experts, columns);
    const GivenPlan plan(device, x, counts, experts);
    const Tensor y = device.empty(y_shape(), x.dtype());
    multiply(device, plan, activation, y);
    return y;
  }

  // With an activation it runs the GEMM again, for the pre-activation.
  GemmGradients gradients(const Device& device, const Tensor& dy, bool wants_x, bool wants_w,
                          bool wants_bias) const {
    check_gradient(device, dy, y_shape(), x.dtype());
    const GivenPlan plan(device, x, counts, w.shape()[0]);
    Tensor dz = dy;
    if (!activation.is_identity()) {
      dz = device.empty(with_last(x.shape(), w.shape()[trans_b ? 1 : 2]), x.dtype());
      multiply(device, plan, Activation{}, dz);
      const auto [rows, width] = check_matrix("y", dy);
      if (rows > 0) {
        device.launch(ActivationGradParams{floats(dz), address(dy), nullptr, activation,
                                           address(dz), nullptr, nullptr, rows, width});
      }
    }
    GemmGradients d;
    if (wants_x) d.x = device.empty_like(x);
    const Rows rows = plan.run(device, d.x, true);
    if (wants_x) input_gradient(device, d.x, dz, w, trans_b, rows.segments, rows.tile_counters);
    if (wants_w) {
      const ExpertOrder order(device, rows.segments);
      d.w = device.empty_like(w);
      weight_gradient(device, {d.w}, dz, {x}, rows.segments, trans_b,
                      {order.experts(), order.tile_counter()});
    }
    if (wants_bias) d.bias = bias_gradient(device, bias, {dz}, rows.segments);
    return d;
  }

 private:
  Shape y_shape() const { return grouped_gemm_shape(x.shape(), w.shape(), trans_b, activation); }

  void multiply(const Device& device, const GivenPlan& plan, Activation applied,
                const Tensor& out) const {
    if (x.numel() == 0) return;
    const Rows rows = plan.run(device, out);
    device.launch(GemmParams{floats(x), nullptr, unquantized(floats(w), trans_b), floats(bias),
                             applied, writable(out), rows.segments, rows.tile_counters,
                             RowsOf{x}.width(), RowsOf{out}.width()});
  }
};

// The masked GEMM on a quantised weight. For FP8, x may be e4m3 values with `x_scales`.
struct QuantizedMaskedGemm {
  const Tensor &x, &x_scales, &counts;
  ExpertMatrix w;
  int experts;
  Activation activation;
  DataType dtype;  // of y

  Tensor check_and_run(const Device& device) const {
    const auto [rows, inputs] = check_rank("x", x, 3, "[E, M, P]");
    check_shape("x", x, {experts, x.dims()[1], w.inputs()}, "[E, M, P]");
    QuantizedRows quantized;
    if (x_scales.defined()) {
      quantized = given_rows(device, w.format, x, x_scales);
    } else {
      check_floats("x", x);
      w.check_takes(x);
    }
    w.check_quantized(device, experts, "w.values", "w.scales");
    if (w.shape.halves != 1 + is_gated(activation))
      refuse("w must be quantised with gated=True if, and only if, the activation is gated");
    const Tensor y = device.empty(with_last(x.shape(), w.shape.shape_n), dtype);
    check_bias(device, "bias", w.bias, y, experts, w.outputs());
    const GivenPlan plan(device, x, counts, experts);
    if (rows == 0) return y;

    Tensor storage;
    if (quantizes_input(w.format) && !quantized.values)
      quantized = quantize_for(device, w.format, x, &storage);
    const Rows planned = plan.run(device, y);
    GemmParams gemm{floats(x),  nullptr,        w.weights(),      floats(w.bias),
                    activation, writable(y),    planned.segments, planned.tile_counters,
                    inputs,     w.shape.shape_n};
    if (quantized.values) gemm.take_quantized(quantized);
    device.launch(gemm);
    return y;
  }
};

// The masked GEMM on DeepGEMM's FP8 operands.
struct Fp8MaskedGemm {
  const Tensor &x, &x_scales, &w, &w_scales, &counts, &bias;
  Activation activation;
  DataType dtype;  // of y

  Tensor check_and_run(const Device& device) const {
    check_operands(device);
    const int experts = w.dims()[0], columns = w.dims()[1];
    if (bias.defined()) {
      device.check_here("bias", bias);
      check_dtype("bias", bias, {dtype}, " like the output");
      check_bias_shape("bias", bias, experts, columns);
    }
    const GivenPlan plan(device, x, counts, experts);
    Tensor y = device.empty(grouped_gemm_shape(x.shape(), w.shape(), true, activation), dtype);
    if (x.numel() == 0) return y;

    // The GEMM kernels scale gate and up separately. If one block of w holds columns of both, the
    // activation needs a launch of its own.
    const int width = last_size(y);
    const bool fuses = !is_gated(activation) || width % kScaleBlock == 0;
    Tensor z = fuses ? y : device.empty(with_last(x.shape(), columns), dtype);
    const Rows rows = plan.run(device, z);
    GemmParams gemm{
        {address(x), DType::kFloat8E4m3},
        nullptr,
        {address(w), DType::kFloat8E4m3, true, kBlockScaledFormat, {}, address(w_scales)},
        floats(bias)};
    gemm.activation = fuses ? activation : Activation{};
    gemm.out = writable(z);
    gemm.segments = rows.segments;
    gemm.tile_counter = rows.tile_counters;
    gemm.shape_k = last_size(x), gemm.shape_n = last_size(z);
    gemm.x_scales = RowScales::by_row(float32s(x_scales), gemm.shape_k);
    device.launch(gemm);
    // The activation's gradient kernel also gives its value. The gradient lands in z, unused.
    if (!fuses) {
      device.launch(ActivationGradParams{floats(z), address(y), nullptr, activation, address(z),
                                         address(y), nullptr, rows.segments.rows, width});
    }
    return y;
  }

 private:
  // Checks all but the counts and the bias.
  void check_operands(const Device& device) const {
    check_e4m3("x's values", x);
    const int inputs = check_rank("x's values", x, 3, "[E, M, P]").width;
    device.check_here("w's values", w);
    check_e4m3("w's values", w);
    check_weight_rank("w's values", w, 3, "[E, N, P]");
    const int64_t experts = x.dims()[0], columns = w.dims()[1],
                  blocks = ceil_div(inputs, kScaleBlock);
    check_range("the number of experts", experts, 1, kMaxExperts);
    check_shape("w's values", w, {experts, columns, inputs}, "[E, N, P]");
    check_halves(columns, activation);
    check_scales(device, "x's scales", x_scales, {experts, x.dims()[1], blocks}, "[E, M, ⌈P/128⌉]");
    check_scales(device, "w's scales", w_scales, {experts, ceil_div(columns, kScaleBlock), blocks},
                 "[E, ⌈N/128⌉, ⌈P/128⌉]");
  }
};

}  // namespace paddle_moe
