// hidden_states [..., H], router_weights [E,H], bias [E] → logits [..., E].
// int options: whether logits are float32, rather than of hidden_states' dtype
#include "ops/support/routing_grad.h"

namespace paddle_moe::router_gemm {

DataType out_dtype(DataType input, const IntOptions& ints) {
  return option(ints, 0, 0) ? DataType::FLOAT32 : input;
}

std::vector<Tensor> forward(const Tensor& x, const Tensor& weights, const OptionalTensor& bias,
                            const IntOptions& ints, const FloatOptions&) {
  const Device device("hidden_states", x);
  check_floats("hidden_states", x);
  check_matrix("hidden_states", x);
  const Scoring scoring{weights, bias};
  scoring.check(device, "router_weights", x);
  return {scoring.run(device, x, out_dtype(x.dtype(), ints))};
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape& weights, const OptionalShape&) {
  return {with_last(x, axis(weights, 0))};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const OptionalDataType&,
                                   const IntOptions& ints, const FloatOptions&) {
  return {out_dtype(x, ints)};
}

}  // namespace paddle_moe::router_gemm

namespace paddle_moe::trainable_router_gemm {

enum Input { kX, kWeights, kBias };

std::vector<Tensor> forward(const Tensor& x, const Tensor& weights, const Tensor& bias,
                            const IntOptions& ints, const FloatOptions& reals) {
  const Training training(ints);
  return router_gemm::forward(x, weights, training.given(kBias, bias), training.own, reals);
}

std::vector<Tensor> backward(const Tensor& x, const Tensor& weights, const Tensor& bias,
                             const Tensor& dy, const IntOptions& ints, const FloatOptions&) {
  const Training training(ints);
  const Device device("hidden_states", x);
  check_gradient(device, dy, with_last(x.shape(), weights.shape()[0]),
                 router_gemm::out_dtype(x.dtype(), training.own));
  const Tensor dlogits =
      dy.dtype() == weights.dtype() ? dy : sum_as(device, dy.shape(), weights.dtype(), dy);
  const ScoringGradients d =
      scoring_gradients(device, {weights, training.given(kBias, bias)}, x, dlogits,
                        training.wants(kX), training.wants(kWeights), training.wants(kBias));
  return or_stand_ins(device, {{d.x, x}, {d.weight, weights}, {d.bias, bias}});
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape& weights, const Shape&) {
  return router_gemm::infer_shapes(x, weights, {});
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&,
                                   const IntOptions& ints, const FloatOptions&) {
  return {router_gemm::out_dtype(x, Training(ints).own)};
}

}  // namespace paddle_moe::trainable_router_gemm

PADDLE_MOE_OP(router_gemm)
    .Inputs({"hidden_states", "router_weights", paddle::Optional("bias")})
    .Outputs({"logits"});
PADDLE_MOE_OP(trainable_router_gemm)
    .Inputs({"hidden_states", "router_weights", "bias"})
    .Outputs({"logits"});
PADDLE_MOE_GRAD_OP(trainable_router_gemm)
    .Inputs({"hidden_states", "router_weights", "bias", paddle::Grad("logits")})
    .Outputs(paddle_moe::gradients_of({"hidden_states", "router_weights", "bias"}));
