// The step "expert GEMMs", with the plan before it and the combine after it, for routed and for
// shared experts. With few tokens, the decode kernels do all three.
#pragma once

#include <optional>

#include "kernels/decode/decode.h"
#include "moe/matrix.h"
#include "moe/plan.h"

namespace paddle_moe {

inline void check_hidden(const Tensor& x, int64_t hidden) {
  if (last_size(x) != hidden) {
    refuse("x must have shape [..., H] with H = ", hidden, ", got ", text(x.shape()));
  }
}

// The two matrices of a feed-forward block, stacked over the routed experts or of a shared expert.
struct Experts {
  ExpertMatrix w_in, w_out;
  Activation activation;

  // The same experts, where the two tensors of values are in a quantised format.
  Experts quantized(Format format, int hidden, int intermediate, const Tensor& in_scales,
                    const Tensor& out_scales) const {
    return {{w_in.values, w_in.bias, format, in_scales, {hidden, intermediate, halves()}},
            {w_out.values, w_out.bias, format, out_scales, {intermediate, hidden, 1}},
            activation};
  }

  int halves() const { return is_gated(activation) ? 2 : 1; }

  // These hold once the checks have passed.
  int count() const { return w_in.values.dims()[0]; }  // E, unless the expert is shared
  int hidden() const { return w_out.outputs(); }
  int intermediate() const { return w_out.inputs(); }
  int columns() const { return intermediate() * halves(); }

  // Checks stacked experts, and returns their number.
  int check_stacked(const Device& device, const Tensor& x) const {
    if (!w_in.is_quantized()) check_weight_rank("w_in", w_in.values, 3, "[E, H, 2I] or [E, H, I]");
    const int64_t experts = w_in.values.dims().size() > 0 ? w_in.values.dims()[0] : 0;
    check_range("the number of experts", experts, 1, kMaxExperts);
    check(device, x, experts);
    return experts;
  }

  // `experts` is kUnstacked for a shared expert.
  void check(const Device& device, const Tensor& x, int experts) const {
    w_in.is_quantized() ? check_quantized(device, x, experts)
                        : check_unquantized(device, x, experts);
    check_bias(device, "b_in", w_in.bias, x, std::max(experts, 1), columns());
    check_bias(device, "b_out", w_out.bias, x, std::max(experts, 1), hidden());
  }

  GemmParams first_gemm(const RowsOf& x, const Rows& rows, const Tensor& out) const {
    return {floats(x.matrix), x.row_tokens,  w_in.weights(), floats(w_in.bias),
            activation,       writable(out), rows.segments,  rows.tile_counter(0),
            hidden(),         intermediate()};
  }

  GemmParams second_gemm(const Tensor& activated, const Rows& rows, const Tensor& out) const {
    return {floats(activated), nullptr,       w_out.weights(), floats(w_out.bias),
            Activation{},      writable(out), rows.segments,   rows.tile_counter(1),
            intermediate(),    hidden()};
  }

  DecodeExperts for_decode(int experts) const {
    return {experts,         intermediate(),    activation,        w_in.weights(),
            w_out.weights(), floats(w_in.bias), floats(w_out.bias)};
  }

 private:
  void check_unquantized(const Device& device, const Tensor& x, int experts) const {
    const bool shared = experts == kUnstacked, gated = is_gated(activation);
    const char* in_name = shared ? "the shared expert's w_in" : "w_in";
    const char* out_name = shared ? "the shared expert's w_out" : "w_out";
    const char* out_layout = shared ? "[I, H]" : "[E, I, H]";
    const char* in_layout = gated ? (shared ? "[H, 2I]" : "[E, H, 2I] for a gated activation")
                                  : (shared ? "[H, I]" : "[E, H, I] for an ungated activation");
    check_like_x(device, in_name, w_in.values, x);
    check_like_x(device, out_name, w_out.values, x);
    check_weight_rank(out_name, w_out.values, shared ? 2 : 3, out_layout);
    check_shape(out_name, w_out.values, stacked(experts, {intermediate(), last_size(x)}),
                out_layout);
    check_shape(in_name, w_in.values, stacked(experts, {last_size(x), columns()}), in_layout);
  }

  void check_quantized(const Device& device, const Tensor& x, int experts) const {
    const bool shared = experts == kUnstacked;
    check_hidden(x, hidden());
    w_in.check_takes(x);
    w_in.check_quantized(device, experts,
                         shared ? "the shared expert's w_in.values" : "w_in.values",
                         shared ? "the shared expert's w_in.scales" : "w_in.scales");
    w_out.check_quantized(device, experts,
                          shared ? "the shared expert's w_out.values" : "w_out.values",
                          shared ? "the shared expert's w_out.scales" : "w_out.scales");
  }
};

// The values and scales of one or more quantised rows, in one allocation.
struct QuantizedBuffer {
  QuantizedBuffer(const Device& device, int64_t count, int width) {
    const int64_t bytes = count * quantized_width(width),
                  scales = count * ceil_div(width, kScaleBlock);
    storage = device.empty({bytes + scales * int64_t{sizeof(float)}}, DataType::UINT8);
    rows.values = uint8s(storage);
    rows.scales = reinterpret_cast<float*>(rows.values + bytes);
  }

  Tensor storage;
  QuantizedRows rows;
};

// Both GEMMs. Returns [rows,H]. If `pre_activation` is given, it gets what the backward needs.
inline Tensor run_gemms(const Device& device, const Experts& experts, const Tensor& x,
                        const Rows& rows, Tensor* pre_activation) {
  const int count = rows.segments.rows, hidden = experts.hidden(),
            intermediate = experts.intermediate();
  const Tensor activated = device.empty({count, intermediate}, x.dtype());
  Tensor outputs = device.empty({count, hidden}, x.dtype());
  if (pre_activation) *pre_activation = device.empty({count, experts.columns()}, x.dtype());
  if (count == 0) return outputs;

  const bool quantizes = quantizes_input(experts.w_in.format);
  const RowsOf x_rows =
      quantizes ? RowsOf{x, rows.tokens} : rows_for_gemm(device, x, rows, intermediate);
  GemmParams first = experts.first_gemm(x_rows, rows, activated);
  GemmParams second = experts.second_gemm(activated, rows, outputs);
  first.pre_activation = pre_activation ? address(*pre_activation) : nullptr;

  std::optional<QuantizedBuffer> quantized_x, quantized_activated;
  if (quantizes) {
    const int tokens = every_token(x).rows;
    quantized_x.emplace(device, tokens, hidden);
    quantized_activated.emplace(device, count, intermediate);
    device.launch(QuantizeRowsParams{first.x, quantized_x->rows, tokens, hidden});
    first.take_quantized(quantized_x->rows);
    first.quantized_out = quantized_activated->rows;
    second.take_quantized(quantized_activated->rows);
  } else {
    first.finished_rows = rows.finished_rows;
    second.follow(first);
  }
  check(run(first, device.target()));
  check(run(second, device.target()));
  return outputs;
}

// Plan, expert GEMMs and combine. Returns y.
inline Tensor run_routed(const Device& device, const Tensor& x, const Choices& choices,
                         const Experts& experts, const RowLimits& limits, const Addend& addend,
                         Tensor* pre_activation) {
  if (x.numel() == 0) return device.empty_like(x);
  const ExpertPlan plan(device, choices, experts.count(), limits);
  const Tensor outputs = run_gemms(device, experts, x, plan.rows, pre_activation);
  return combine(device, x, {floats(outputs), plan.rows.map, floats(choices.weights)}, addend);
}

// The caller still has to add the routing.
inline DecodeParams decode_params(const Tensor& x, int top_k, const Experts& experts) {
  DecodeParams params{floats(x), nullptr, every_token(x).rows, experts.hidden(), top_k};
  params.routed = experts.for_decode(experts.count());
  return params;
}

// Returns y. It allocates the scratch, unless that is given.
inline Tensor run_decode(const Device& device, const Tensor& x, DecodeParams params) {
  Tensor y = device.empty_like(x);
  params.y = y.data();
  phi::Allocator::AllocationPtr scratch;
  if (!params.scratch) {
    scratch = device.scratch(scratch_bytes(params, device.target()));
    params.scratch = scratch->ptr();
  }
  check(run(params, device.target()));
  return y;
}

// All of fused_experts, in any format.
inline Tensor check_and_run_routed(const Device& device, const Tensor& x, const Choices& choices,
                                   const Experts& experts, float capacity_factor,
                                   Tensor* pre_activation = nullptr) {
  check_floats("x", x);
  const int tokens = check_matrix("x", x).rows;
  const int most_choices = lesser(experts.check_stacked(device, x), kMaxChoices);
  check_pair_integers(device, "expert_ids", choices.expert_ids, tokens, most_choices);
  check_pair_weights(device, "weights", choices.weights, choices.expert_ids.shape());
  DecodeParams decode = decode_params(x, last_size(choices.expert_ids), experts);
  decode.expert_ids = integers(choices.expert_ids), decode.weights = floats(choices.weights);
  if (!pre_activation && capacity_factor <= 0 && suits(decode, device.target()))
    return run_decode(device, x, decode);
  return run_routed(device, x, choices, experts, {capacity_factor}, {}, pre_activation);
}

// An expert that every token uses. Its gate is a router of one expert, with a sigmoid.
struct SharedExpert {
  Experts matrices;
  const Tensor& gate;  // [1,H], optional

  void check(const Device& device, const Tensor& x) const {
    matrices.check(device, x, kUnstacked);
    if (!gate.defined()) return;
    Scoring{gate}.check(device, "the shared expert's gate", x);
    check_shape("the shared expert's gate", gate, {1, last_size(x)}, "[1, H]");
  }

  Addend run(const Device& device, const Tensor& x, Tensor* pre_activation) const {
    if (x.numel() == 0) return {};
    return {run_gemms(device, matrices, x, {every_token(x)}, pre_activation),
            gate.defined() ? Scoring{gate}.run(device, x, DataType::FLOAT32) : Tensor()};
  }

  // All of shared_expert, in any format.
  Tensor check_and_run(const Device& device, const Tensor& x, const Tensor& add_to,
                       Tensor* pre_activation = nullptr) const {
    check_floats("x", x);
    check_matrix("x", x);
    check(device, x);
    CombineParams routed;
    if (add_to.defined()) {
      check_like_x(device, "add_to", add_to, x);
      check_shape("add_to", add_to, x.shape(), "[..., H]");
      routed.rows = floats(add_to);
      routed.map.choices = 1;
    }
    return combine(device, x, routed, run(device, x, pre_activation));
  }
};

}  // namespace paddle_moe
