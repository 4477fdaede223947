// The steps "plan", "expert GEMMs" and "combine", for routed and for shared experts.
#pragma once

#include "kernels/rows/combine.h"
#include "ops/support/expert_plan.h"

namespace paddle_moe {

inline Activation activation_option(const std::vector<int>& options, size_t index) {
  const int code = option(options, index, 0);
  check_range("the activation's code", code, 0, static_cast<int>(Activation::kCount) - 1);
  return static_cast<Activation>(code);
}

inline void check_like_x(const Device& device, const char* name, const Tensor& tensor,
                         const Tensor& x) {
  device.check_here(name, tensor);
  check_dtype(name, tensor, {x.dtype()}, " like x");
}

inline void check_bias(const Device& device, const char* name, const OptionalTensor& bias,
                       const Tensor& x, int64_t experts, int64_t width) {
  if (!bias) return;
  check_like_x(device, name, *bias, x);
  if (bias->shape() != Shape{experts, 1, width}) {
    check_shape(name, *bias, {experts, width}, "[E, 1, N] or [E, N]");
  }
}

// The two matrices of a feed-forward block: stacked over experts, or of one shared expert.
struct FeedForward {
  const Tensor& w_in;
  const Tensor& w_out;
  const OptionalTensor& b_in;
  const OptionalTensor& b_out;
  Activation activation;

  // Checks stacked experts, and returns their number.
  int check_stacked(const Device& device, const Tensor& x) const {
    check_weight_rank("w_in", w_in, 3, "[E, H, 2I] or [E, H, I]");
    check_range("the number of experts", w_in.shape()[0], 1, kMaxExperts);
    check(device, x, {w_in.shape()[0]});
    return w_in.shape()[0];
  }

  int inner() const { return w_out.shape().rbegin()[1]; }
  int columns() const { return w_in.shape().back(); }

  // `stack` is {E}, or empty for a shared expert.
  void check(const Device& device, const Tensor& x, const Shape& stack) const {
    const bool shared = stack.empty(), gated = is_gated(activation);
    const char* in_name = shared ? "the shared expert's w_in" : "w_in";
    const char* out_name = shared ? "the shared expert's w_out" : "w_out";
    const char* out_layout = shared ? "[I, H]" : "[E, I, H]";
    const char* in_layout = gated ? (shared ? "[H, 2I]" : "[E, H, 2I] for a gated activation")
                                  : (shared ? "[H, I]" : "[E, H, I] for an ungated activation");
    check_like_x(device, in_name, w_in, x);
    check_like_x(device, out_name, w_out, x);
    check_weight_rank(out_name, w_out, stack.size() + 2, out_layout);
    const int64_t hidden = x.shape().back(), columns = int64_t{inner()} * (gated ? 2 : 1);
    const auto stacked = [&](int64_t rows, int64_t width) {
      return shared ? Shape{rows, width} : Shape{stack[0], rows, width};
    };
    check_shape(out_name, w_out, stacked(inner(), hidden), out_layout);
    check_shape(in_name, w_in, stacked(hidden, columns), in_layout);
    check_bias(device, "b_in", b_in, x, shared ? 1 : stack[0], columns);
    check_bias(device, "b_out", b_out, x, shared ? 1 : stack[0], hidden);
  }

  GemmParams first_product(const Tensor& x, const Rows& rows, Tensor& out) const {
    const int hidden = x.shape().back();
    return {floats(x),     rows.tokens,   floats(w_in),         false,  floats(b_in), activation,
            writable(out), rows.segments, rows.tile_counter(0), hidden, inner()};
  }

  // Returns [rows,H]. If given, `kept` gets the pre-activation.
  Tensor run(const Device& device, const Tensor& x, const Rows& rows, Tensor* kept) const {
    const int hidden = x.shape().back(), count = rows.segments.rows;
    Tensor activated = device.empty({count, inner()}, x.dtype());
    Tensor outputs = device.empty({count, hidden}, x.dtype());
    if (kept) *kept = device.empty({count, columns()}, x.dtype());
    if (count == 0) return outputs;
    GemmParams first = first_product(x, rows, activated);
    first.pre_activation = kept ? address(*kept) : nullptr;
    device.launch(first);
    device.launch(GemmParams{floats(activated), nullptr, floats(w_out), false, floats(b_out),
                             Activation::kNone, writable(outputs), rows.segments,
                             rows.tile_counter(1), inner(), hidden});
    return outputs;
  }
};

// What is added to each token: a shared expert's output, or x. Either tensor may be undefined.
struct Addend {
  Tensor rows, gate_logits;
};

struct SharedExpert {
  const Tensor& w_in;
  const Tensor& w_out;
  const OptionalTensor& gate;  // [1,H]
  Activation activation;

  void check(const Device& device, const Tensor& x) const {
    FeedForward{w_in, w_out, {}, {}, activation}.check(device, x, {});
    if (!gate) return;
    Scoring{*gate, {}}.check(device, "the shared expert's gate", x);
    check_shape("the shared expert's gate", *gate, {1, x.shape().back()}, "[1, H]");
  }

  Addend run(const Device& device, const Tensor& x, Tensor* kept) const {
    if (x.numel() == 0) return {};
    return {FeedForward{w_in, w_out, {}, {}, activation}.run(device, x, {every_token(x)}, kept),
            gate ? Scoring{*gate, {}}.run(device, x, DataType::FLOAT32) : Tensor()};
  }
};

// Completes `params`, which describes the routed rows, and runs it. Returns a tensor like x.
inline Tensor combine(const Device& device, const Tensor& x, CombineParams params,
                      const Addend& addend) {
  Tensor y = device.empty(x.shape(), x.dtype());
  if (x.numel() == 0) return y;
  params.extra = addend.rows.defined() ? addend.rows.data() : nullptr;
  params.extra_logits = addend.gate_logits.defined() ? addend.gate_logits.data<float>() : nullptr;
  params.out = writable(y);
  params.width = x.shape().back();
  params.rows.dtype = params.out.dtype;
  params.map.tokens = x.numel() / params.width;
  device.launch(params);
  return y;
}

inline Tensor run_experts(const Device& device, const Tensor& x, const Choices& choices,
                          const FeedForward& experts, const RowLimits& limits, const Addend& addend,
                          Tensor* kept) {
  if (x.numel() == 0) return device.empty(x.shape(), x.dtype());
  const ExpertPlan plan(device, choices, experts.w_in.shape()[0], limits);
  const Tensor outputs = experts.run(device, x, plan.rows, kept);
  return combine(device, x, {floats(outputs), plan.map, floats(choices.weights)}, addend);
}

}  // namespace paddle_moe
