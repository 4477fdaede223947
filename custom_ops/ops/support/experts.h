// The steps "plan", "expert GEMMs" and "combine", for routed and for shared experts.
#pragma once

#include "ops/support/combine.h"
#include "ops/support/decode.h"

namespace paddle_moe {

struct SharedExpert {
  const Tensor& w_in;
  const Tensor& w_out;
  const OptionalTensor& gate;  // [1,H]
  Activation activation;
  Quantization quantization = {};

  FeedForward matrices() const {
    static const OptionalTensor no_bias;
    return {w_in, w_out, no_bias, no_bias, activation, quantization};
  }

  void check(const Device& device, const Tensor& x) const {
    matrices().check(device, x, kUnstacked);
    if (!gate) return;
    Scoring{*gate, {}}.check(device, "the shared expert's gate", x);
    check_shape("the shared expert's gate", *gate, {1, last_size(x)}, "[1, H]");
  }

  Addend run(const Device& device, const Tensor& x, Tensor* kept) const {
    if (x.numel() == 0) return {};
    return {matrices().run(device, x, {every_token(x)}, kept),
            gate ? Scoring{*gate, {}}.run(device, x, DataType::FLOAT32) : Tensor()};
  }
};

inline Tensor run_experts(const Device& device, const Tensor& x, const Choices& choices,
                          const FeedForward& experts, const RowLimits& limits, const Addend& addend,
                          Tensor* kept) {
  if (x.numel() == 0) return device.empty(x.shape(), x.dtype());
  const ExpertPlan plan(device, choices, experts.stack(), limits);
  const Tensor outputs = experts.run(device, x, plan.rows, kept);
  return combine(device, x, {floats(outputs), plan.rows.map, floats(choices.weights)}, addend);
}

// All of fused_experts, in any format.
inline Tensor check_and_run_experts(const Tensor& x, const Choices& choices,
                                    const FeedForward& experts, float capacity_factor,
                                    Tensor* kept) {
  const Device device("x", x);
  check_floats("x", x);
  const int tokens = check_matrix("x", x).rows;
  const int most_choices = lesser(experts.check_stacked(device, x), kMaxChoices);
  check_pair_integers(device, "expert_ids", choices.expert_ids, tokens, most_choices);
  check_pair_weights(device, "weights", choices.weights, choices.expert_ids.shape());
  DecodeParams decode = for_decode(x, last_size(choices.expert_ids), experts);
  decode.expert_ids = integers(choices.expert_ids), decode.weights = floats(choices.weights);
  if (!kept && capacity_factor <= 0 && suits_decode(device, decode))
    return run_decode(device, x, decode);
  return run_experts(device, x, choices, experts, {capacity_factor}, {}, kept);
}

// All of shared_expert, in any format.
inline Tensor check_and_run_shared(const Tensor& x, const SharedExpert& expert,
                                   const OptionalTensor& add_to, Tensor* kept) {
  const Device device("x", x);
  check_floats("x", x);
  check_matrix("x", x);
  expert.check(device, x);
  CombineParams routed;
  if (add_to) {
    check_like_x(device, "add_to", *add_to, x);
    check_shape("add_to", *add_to, x.shape(), "[..., H]");
    routed.rows = floats(add_to);
    routed.map.choices = 1;
  }
  return combine(device, x, routed, expert.run(device, x, kept));
}

}  // namespace paddle_moe
