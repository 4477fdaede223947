// The whole token-choice layer: router_gemm, route, fused_experts and shared_expert in one call.
// x [..., H] → y like x, logits float32 [..., E], weights float32 and expert_ids int32 [..., K].
// int options:   activation, the shared expert's activation, then route's
// float options: route's
#include "ops/support/experts.h"
#include "ops/support/register.h"

namespace paddle_moe::layer {

RouteOptions routing(const IntOptions& ints, const FloatOptions& reals) {
  return route_options({ints.begin() + lesser<size_t>(2, ints.size()), ints.end()}, reals);
}

std::vector<Tensor> forward(const Tensor& x, const Tensor& router_weight, const Tensor& w_in,
                            const Tensor& w_out, const OptionalTensor& router_bias,
                            const OptionalTensor& selection_bias, const OptionalTensor& mask,
                            const OptionalTensor& b_in, const OptionalTensor& b_out,
                            const OptionalTensor& shared_w_in, const OptionalTensor& shared_w_out,
                            const OptionalTensor& shared_gate, const IntOptions& ints,
                            const FloatOptions& reals) {
  const Device device("x", x);
  check_floats("x", x);
  const auto [tokens, hidden] = check_matrix("x", x);
  check_weight_rank("w_in", w_in, 3, "[E, H, 2I] or [E, H, I]");
  if (hidden != w_in.shape()[1]) {
    refuse("x must have shape [..., H] with H = ", w_in.shape()[1], ", got ", text(x.shape()));
  }
  check_dtype("x", x, {w_in.dtype()}, " like the layer's experts");
  const Scoring scoring{router_weight, router_bias};
  const Selection selection{routing(ints, reals), selection_bias, mask};
  const FeedForward experts{w_in, w_out, b_in, b_out, activation_option(ints, 0)};
  scoring.check(device, "the router's weight", x);
  selection.check(device, tokens, router_weight.shape()[0]);
  experts.check(device, x, {router_weight.shape()[0]});

  Addend shared;
  if (shared_w_in || shared_w_out || shared_gate) {
    if (!shared_w_in || !shared_w_out) refuse("a shared expert needs both w_in and w_out");
    const SharedExpert expert{*shared_w_in, *shared_w_out, shared_gate, activation_option(ints, 1)};
    expert.check(device, x);
    shared = expert.run(device, x);
  }
  const Tensor logits = scoring.run(device, x, DataType::FLOAT32);
  const Choices choices = selection.run(device, logits);
  const Tensor y = run_experts(device, x, choices, experts, shared);
  return {y, logits, choices.weights, choices.expert_ids};
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape& router_weight, const Shape&,
                                const Shape&, const OptionalShape&, const OptionalShape&,
                                const OptionalShape&, const OptionalShape&, const OptionalShape&,
                                const OptionalShape&, const OptionalShape&, const OptionalShape&,
                                const IntOptions& ints, const FloatOptions& reals) {
  const Shape choices = with_last(x, routing(ints, reals).top_k);
  return {x, with_last(x, axis(router_weight, 0)), choices, choices};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&,
                                   const DataType&, const OptionalDataType&,
                                   const OptionalDataType&, const OptionalDataType&,
                                   const OptionalDataType&, const OptionalDataType&,
                                   const OptionalDataType&, const OptionalDataType&,
                                   const OptionalDataType&) {
  return {x, DataType::FLOAT32, DataType::FLOAT32, DataType::INT32};
}

}  // namespace paddle_moe::layer

PADDLE_MOE_OP(layer)
    .Inputs({"x", "router_weight", "w_in", "w_out", paddle::Optional("router_bias"),
             paddle::Optional("selection_bias"), paddle::Optional("mask"), paddle::Optional("b_in"),
             paddle::Optional("b_out"), paddle::Optional("shared_w_in"),
             paddle::Optional("shared_w_out"), paddle::Optional("shared_gate")})
    .Outputs({"y", "logits", "weights", "expert_ids"});
