// The step "expert GEMMs", with the plan before it and the combine after it, for routed and for
// shared experts. With few tokens, the decode kernels do all three.
#pragma once

#include <utility>

#include "moe/feed_forward.h"

namespace paddle_moe {

// Where a forward puts what the backward needs. All are null if it saves nothing.
struct ToSave {
  Tensor* routed = nullptr;     // the pre-activation
  Tensor* projected = nullptr;  // x's projection by the adapter of w_in
  Tensor* shared = nullptr;     // the shared expert's pre-activation
};

// Each GEMM waits for its projection, so these launches do not overlap.
inline Tensor run_adapted_gemms(const Device& device, const Experts& experts, const Tensor& x,
                                const Rows& rows, ToSave saved) {
  const auto allocate = [&](int width) {
    return device.empty({rows.segments.rows, width}, x.dtype());
  };
  const Tensor activated = allocate(experts.intermediate()), outputs = allocate(experts.hidden());
  const RowsOf inputs = input_rows(device, x, rows, experts.intermediate());
  GemmParams first = experts.first_gemm(inputs, rows, activated);
  if (saved.routed) first.pre_activation = address(*saved.routed = allocate(experts.columns()));
  const Tensor projected = run_adapted(device, first, experts.w_in, inputs);
  if (saved.projected) *saved.projected = projected;
  run_adapted(device, experts.second_gemm(activated, rows, outputs), experts.w_out, {activated});
  return outputs;
}

// Both GEMMs. Returns [rows,H].
inline Tensor run_gemms(const Device& device, const Experts& experts, const Tokens& tokens,
                        const Rows& rows, ToSave saved) {
  if (experts.has_adapters()) return run_adapted_gemms(device, experts, tokens.x, rows, saved);
  ExpertGemms gemms(device, experts, tokens, rows, saved.routed);
  if (rows.segments.rows == 0) return gemms.outputs;
  gemms.first.finished_rows = rows.finished_rows;
  gemms.second.follow(gemms.first);
  check(run(gemms.first, device.target()));
  check(run(gemms.second, device.target()));
  return gemms.outputs;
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

  Tensor gate_logits(const Device& device, const Tensor& x) const {
    return gate.defined() ? Scoring{gate}.run(device, x, DataType::FLOAT32) : Tensor();
  }

  Addend run(const Device& device, const Tensor& x, Tensor* pre_activation) const {
    if (x.numel() == 0) return {};
    return {run_gemms(device, matrices, {x}, {every_token(x)}, {pre_activation}),
            gate_logits(device, x)};
  }

  // Its GEMMs and those of the routed experts take turns, so that none reads what the launch before
  // writes. Each then begins on the SMs that the one before leaves idle. Returns the routed
  // experts' outputs, and puts its own in `outputs`.
  Tensor run_beside(const Device& device, const Experts& experts, const Tensor& x, const Rows& rows,
                    ToSave saved, Tensor* outputs) const {
    Rows tokens{every_token(x)};
    tokens.tile_counters = rows.tile_counter(2);
    ExpertGemms routed(device, experts, {x}, rows, saved.routed);
    ExpertGemms shared(device, matrices, {x}, tokens, saved.shared);
    const bool has_rows = rows.segments.rows > 0;
    routed.first.starts_early = shared.second.starts_early = routed.second.starts_early = has_rows;
    for (const GemmParams* gemm : {&shared.first, &routed.first, &shared.second, &routed.second}) {
      if (gemm->segments.rows > 0) device.launch(*gemm);
    }
    *outputs = shared.outputs;
    return routed.outputs;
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

// Plan, expert GEMMs and combine. Returns y. A shared expert takes the place of `addend`.
inline Tensor run_routed(const Device& device, const Tokens& tokens, const Choices& choices,
                         const Experts& experts, const RowLimits& limits, Addend addend,
                         ToSave saved, const SharedExpert* shared = nullptr) {
  const Tensor& x = tokens.x;
  if (x.numel() == 0) return device.empty_like(x);
  if (shared && experts.has_adapters())
    addend = std::exchange(shared, nullptr)->run(device, x, saved.shared);
  if (shared) addend.gate_logits = shared->gate_logits(device, x);
  const ExpertPlan plan(device, choices, experts.count(), limits,
                        experts.weight_on_input ? Weighing::kInputs : Weighing::kNone);
  const Tensor outputs =
      shared ? shared->run_beside(device, experts, x, plan.rows, saved, &addend.rows)
             : run_gemms(device, experts, tokens, plan.rows, saved);
  CombineParams sum{floats(outputs), plan.rows.map};
  if (!experts.weight_on_input) sum.weights = floats(choices.weights);
  sum.discards_rows = keeps_outputs(device, experts, x, plan.rows);
  return combine(device, x, sum, addend);
}

// The caller still has to add the routing.
inline DecodeParams decode_params(const Tensor& x, int top_k, const Experts& experts) {
  DecodeParams params{floats(x), nullptr, every_token(x).rows, experts.hidden(), top_k};
  params.routed = experts.for_decode(experts.count());
  return params;
}

// Decode reads one row for each token, so it can weight the input only of a single choice.
inline bool suits_decode(const Device& device, const DecodeParams& params, const Experts& experts) {
  return !experts.has_adapters() && (!experts.weight_on_input || params.top_k == 1) &&
         suits(params, device.target());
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

// The same for choices that have been made.
inline Tensor decode_choices(const Device& device, const Tensor& x, const Choices& choices,
                             const Experts& experts, DecodeParams params) {
  params.expert_ids = integers(choices.expert_ids);
  if (!experts.weight_on_input) {
    params.weights = floats(choices.weights);
    return run_decode(device, x, params);
  }
  CombineParams product{floats(x), {}, floats(choices.weights)};
  product.map.choices = 1;
  const Tensor weighted = combine(device, x, product, {});
  Tensor storage;
  if (quantizes_input(experts.w_in.format)) {
    params.routed_quantized_x = quantize_for(device, experts.w_in.format, weighted, &storage);
  } else {
    params.routed_x = address(weighted);
  }
  return run_decode(device, x, params);
}

// All of fused_experts, in any format.
inline Tensor check_and_run_routed(const Device& device, const Tokens& tokens,
                                   const Choices& choices, const Experts& experts,
                                   const RowLimits& limits, ToSave saved = {}) {
  const Tensor& x = tokens.x;
  limits.check(device);
  check_floats("x", x);
  const int count = check_matrix("x", x).rows;
  const int stack = experts.check_stacked(device, x);
  // A rank's share of the experts, which comes with a bound on its rows, may be fewer than K.
  const int most_choices = limits.most_rows < INT32_MAX ? kMaxChoices : lesser(stack, kMaxChoices);
  check_pair_integers(device, "expert_ids", choices.expert_ids, count, most_choices);
  check_pair_weights(device, "weights", choices.weights, choices.expert_ids.shape());
  DecodeParams decode = decode_params(x, last_size(choices.expert_ids), experts);
  decode.routed_quantized_x = tokens.quantized;
  if (!saved.routed && !limits.drops() && suits_decode(device, decode, experts))
    return decode_choices(device, x, choices, experts, decode);
  return run_routed(device, tokens, choices, experts, limits, {}, saved);
}

}  // namespace paddle_moe
