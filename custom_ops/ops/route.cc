// The steps "score" and "select" as ops of their own.
#include "ops/arguments.h"

// hidden_states [..., H], router_weights [E,H], bias [E] → logits [..., E].
namespace paddle_moe::router_gemm {

MOE_INPUTS(hidden_states, router_weights, OPTIONAL(bias));

template <class AnyOptions>
DataType logits_dtype(DataType x, const AnyOptions& options) {
  return options.float32_logits ? DataType::FLOAT32 : x;
}

constexpr auto forward = [](const auto& in, const auto& options) {
  const Tensor& x = in.hidden_states;
  const Device device("hidden_states", x, options.batch_invariant);
  check_floats("hidden_states", x);
  check_matrix("hidden_states", x);
  const Scoring scoring{in.router_weights, in.bias};
  scoring.check(device, "router_weights", x);
  return Tensors{scoring.run(device, x, logits_dtype(x.dtype(), options))};
};

constexpr auto infer_shapes = [](const auto& in) {
  return Shapes(1, with_last(in.hidden_states, axis(in.router_weights, 0)));
};

constexpr auto infer_dtypes = [](const auto& in, const auto& options) {
  return DataTypes{logits_dtype(in.hidden_states, options)};
};

MOE_OP(router_gemm, logits);

}  // namespace paddle_moe::router_gemm

namespace paddle_moe::trainable_router_gemm {

MOE_INPUTS(hidden_states, router_weights, bias);

using router_gemm::forward, router_gemm::infer_dtypes, router_gemm::infer_shapes;

MOE_OP(trainable_router_gemm, logits);

MOE_GRAD_INPUTS(hidden_states, router_weights, bias, GRAD(logits));

Tensors backward(const GradInputs<Tensor>& in, const Options& options,
                 const Inputs<Request>& wants) {
  const Tensor &x = in.hidden_states, &weight = in.router_weights, &dy = in.d_logits;
  const Device device("hidden_states", x);
  check_gradient(device, dy, with_last(x.shape(), weight.dims()[0]),
                 router_gemm::logits_dtype(x.dtype(), options));
  const Tensor dlogits =
      dy.dtype() == weight.dtype() ? dy : sum_as(device, dy.shape(), weight.dtype(), dy);
  const ScoringGradients d = scoring_gradients(
      device, {weight, in.bias}, x, dlogits, wants.hidden_states, wants.router_weights, wants.bias);
  return {d.x, d.weight, d.bias};
}

constexpr NameList kMatrices{"router_weights"};

MOE_GRAD_OP_WITH_MAIN_GRAD(trainable_router_gemm, hidden_states, router_weights, bias);

}  // namespace paddle_moe::trainable_router_gemm

// logits [..., E], selection_bias [E], mask [...] → weights float32 and expert_ids int32 [..., K].
namespace paddle_moe::route {

MOE_INPUTS(logits, OPTIONAL(selection_bias), OPTIONAL(mask));

template <class AnyInputs, class AnyOptions>
Tensors run(const AnyInputs& in, const AnyOptions& options, const Tensor& given_ids) {
  const Device device("logits", in.logits);
  const Selection selection{routing_of(options), in.selection_bias, in.mask, given_ids};
  const Choices choices = selection.check_and_run(device, in.logits);
  return {choices.weights, choices.expert_ids};
}

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  return run(in, options, kAbsent);
}

constexpr auto infer_shapes = [](const auto& in, const auto& options) {
  return Shapes(2, with_last(in.logits, options.top_k));
};

constexpr auto infer_dtypes = [](const auto&) {
  return DataTypes{DataType::FLOAT32, DataType::INT32};
};

MOE_OP(route, weights, expert_ids);

MOE_GRAD_INPUTS(logits, expert_ids, GRAD(weights));

constexpr auto backward = [](const auto& in, const auto& options) {
  const Device device("logits", in.logits);
  return Tensors{
      selection_gradient(device, in.logits, in.expert_ids, in.d_weights, routing_of(options))};
};

MOE_GRAD_OP(route, logits);

}  // namespace paddle_moe::route

// The same for given_ids [..., K]. In the result, an id outside [0, E) is −1.
namespace paddle_moe::given_route {

MOE_INPUTS(logits, OPTIONAL(selection_bias), OPTIONAL(mask), given_ids);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  return route::run(in, options, in.given_ids);
}

using route::backward, route::GradInputs, route::infer_dtypes, route::infer_shapes;

MOE_OP(given_route, weights, expert_ids);
MOE_GRAD_OP(given_route, logits);

}  // namespace paddle_moe::given_route
