// The steps "plan", "expert GEMMs" and "combine", for routed and for shared experts.
#pragma once

#include "kernels/routing/plan.h"
#include "kernels/rows/combine.h"
#include "ops/support/routing.h"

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

  int inner() const { return w_out.shape().rbegin()[1]; }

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

  // Returns [rows,H].
  Tensor run(const Device& device, const Tensor& x, const Segments& segments,
             const int32_t* row_tokens = nullptr, int32_t* tile_counters = nullptr) const {
    const int hidden = x.shape().back();
    Tensor activated = device.empty({segments.rows, inner()}, x.dtype());
    Tensor rows = device.empty({segments.rows, hidden}, x.dtype());
    device.launch(GemmParams{floats(x), row_tokens, floats(w_in), false, floats(b_in), activation,
                             writable(activated), segments, tile_counters, hidden, inner()});
    device.launch(GemmParams{floats(activated), nullptr, floats(w_out), false, floats(b_out),
                             Activation::kNone, writable(rows), segments,
                             tile_counters ? tile_counters + 1 : nullptr, inner(), hidden});
    return rows;
  }
};

// What a shared expert adds to each token. Either tensor may be undefined.
struct SharedOutput {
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

  SharedOutput run(const Device& device, const Tensor& x) const {
    if (x.numel() == 0) return {};
    Segments all_tokens;
    all_tokens.rows = x.numel() / x.shape().back();
    return {FeedForward{w_in, w_out, {}, {}, activation}.run(device, x, all_tokens),
            gate ? Scoring{*gate, {}}.run(device, x, DataType::FLOAT32) : Tensor()};
  }
};

// Completes `params`, which describes the routed rows, and runs it. Returns a tensor like x.
inline Tensor combine(const Device& device, const Tensor& x, CombineParams params,
                      const SharedOutput& shared) {
  Tensor y = device.empty(x.shape(), x.dtype());
  if (x.numel() == 0) return y;
  params.extra = shared.rows.defined() ? shared.rows.data() : nullptr;
  params.extra_logits = shared.gate_logits.defined() ? shared.gate_logits.data<float>() : nullptr;
  params.out = writable(y);
  params.width = x.shape().back();
  params.tokens = x.numel() / params.width;
  device.launch(params);
  return y;
}

// The plan's arrays lie in one allocation, which `storage` keeps.
inline PlanParams plan_rows(const Device& device, const Tensor& expert_ids, int experts,
                            Tensor* storage) {
  PlanParams plan{integers(expert_ids)};
  plan.pairs = expert_ids.numel();
  plan.top_k = expert_ids.shape().back();
  plan.experts = experts;
  const int64_t per_expert = 2 + plan_blocks(plan.pairs);
  *storage = device.empty({2 * int64_t{plan.pairs} + per_expert * experts + kTileCounters},
                          DataType::INT32);
  plan.row_tokens = storage->data<int32_t>();
  plan.token_rows = plan.row_tokens + plan.pairs;
  plan.starts = plan.token_rows + plan.pairs;
  plan.counts = plan.starts + experts;
  plan.tile_counters = plan.counts + experts;
  plan.scratch = plan.tile_counters + kTileCounters;
  device.launch(plan);
  return plan;
}

inline Tensor run_experts(const Device& device, const Tensor& x, const Choices& choices,
                          const FeedForward& experts, const SharedOutput& shared = {}) {
  if (x.numel() == 0) return device.empty(x.shape(), x.dtype());
  Tensor plan_storage;
  const PlanParams plan =
      plan_rows(device, choices.expert_ids, experts.w_in.shape()[0], &plan_storage);
  const Segments segments{plan.starts, plan.counts, plan.experts, plan.pairs};
  const Tensor rows = experts.run(device, x, segments, plan.row_tokens, plan.tile_counters);
  CombineParams routed{rows.data(), plan.token_rows, floats(choices.weights)};
  routed.choices = plan.top_k;
  return combine(device, x, routed, shared);
}

}  // namespace paddle_moe
