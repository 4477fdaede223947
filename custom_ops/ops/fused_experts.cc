// x [..., H], expert_ids and weights [..., K], w_in [E,H,2I] or [E,H,I], w_out [E,I,H],
// b_in and b_out [E,N] or [E,1,N] → y like x.
// int options:   activation
// float options: capacity factor (0: drop nothing)
#include "ops/support/experts_grad.h"

namespace paddle_moe::fused_experts {

Tensor run(const Tensor& x, const Tensor& expert_ids, const Tensor& weights, const Tensor& w_in,
           const Tensor& w_out, const OptionalTensor& b_in, const OptionalTensor& b_out,
           const IntOptions& ints, const FloatOptions& reals, Tensor* kept) {
  const FeedForward experts{w_in, w_out, b_in, b_out, activation_option(ints, 0, reals, 1)};
  return check_and_run_experts(x, {weights, expert_ids}, experts, option(reals, 0, 0.f), kept);
}

std::vector<Tensor> forward(const Tensor& x, const Tensor& expert_ids, const Tensor& weights,
                            const Tensor& w_in, const Tensor& w_out, const OptionalTensor& b_in,
                            const OptionalTensor& b_out, const IntOptions& ints,
                            const FloatOptions& reals) {
  return {run(x, expert_ids, weights, w_in, w_out, b_in, b_out, ints, reals, nullptr)};
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape&, const Shape&, const Shape&,
                                const Shape&, const OptionalShape&, const OptionalShape&) {
  return {x};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&,
                                   const DataType&, const DataType&, const OptionalDataType&,
                                   const OptionalDataType&) {
  return {x};
}

}  // namespace paddle_moe::fused_experts

namespace paddle_moe::trainable_fused_experts {

enum Input { kX, kExpertIds, kWeights, kWIn, kWOut, kBIn, kBOut };

std::vector<Tensor> forward(const Tensor& x, const Tensor& expert_ids, const Tensor& weights,
                            const Tensor& w_in, const Tensor& w_out, const Tensor& b_in,
                            const Tensor& b_out, const IntOptions& ints,
                            const FloatOptions& reals) {
  const Training training(ints);
  Tensor z;
  const Tensor y =
      fused_experts::run(x, expert_ids, weights, w_in, w_out, training.given(kBIn, b_in),
                         training.given(kBOut, b_out), training.own, reals, training.keep_in(&z));
  return {y, or_one_row(z, x, w_in)};
}

std::vector<Tensor> backward(const Tensor& x, const Tensor& expert_ids, const Tensor& weights,
                             const Tensor& w_in, const Tensor& w_out, const Tensor& b_in,
                             const Tensor& b_out, const Tensor& z, const Tensor& dy,
                             const IntOptions& ints, const FloatOptions& reals) {
  const Training training(ints);
  const Device device("x", x);
  check_gradient(device, dy, x.shape(), x.dtype());
  const TrainableExperts experts(training, kWIn, w_in, w_out, b_in, b_out);
  RoutedBackward routed(device, x, dy, {weights, expert_ids}, experts.matrices(reals),
                        training.kept(z), {option(reals, 0, 0.f)},
                        experts.wanted(training.wants(kX), training.wants(kWeights)));
  routed.finish();
  return experts.results(device, routed.grads, x, {routed.grads.weights, weights});
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape&, const Shape&, const Shape& w_in,
                                const Shape&, const Shape&, const Shape&) {
  return {x, kept_shape(w_in)};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&,
                                   const DataType&, const DataType&, const DataType&,
                                   const DataType&) {
  return {x, x};
}

}  // namespace paddle_moe::trainable_fused_experts

PADDLE_MOE_OP(fused_experts)
    .Inputs({"x", "expert_ids", "weights", "w_in", "w_out", paddle::Optional("b_in"),
             paddle::Optional("b_out")})
    .Outputs({"y"});
PADDLE_MOE_OP(trainable_fused_experts)
    .Inputs({"x", "expert_ids", "weights", "w_in", "w_out", "b_in", "b_out"})
    .Outputs({"y", "z"});
PADDLE_MOE_GRAD_OP(trainable_fused_experts)
    .Inputs({"x", "expert_ids", "weights", "w_in", "w_out", "b_in", "b_out", "z",
             paddle::Grad("y")})
    .Outputs(paddle_moe::gradients_of({"x", "weights", "w_in", "w_out", "b_in", "b_out"}));
