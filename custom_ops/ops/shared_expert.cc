// x [..., H], w_in [H,2I] or [H,I], w_out [I,H], gate [1,H], add_to like x → y like x.
// int options: activation
#include "ops/support/experts_grad.h"

namespace paddle_moe::shared_expert {

Tensor run(const Tensor& x, const Tensor& w_in, const Tensor& w_out, const OptionalTensor& gate,
           const OptionalTensor& add_to, const IntOptions& ints, const FloatOptions& reals,
           Tensor* kept) {
  return check_and_run_shared(x, {w_in, w_out, gate, activation_option(ints, 0, reals)}, add_to,
                              kept);
}

std::vector<Tensor> forward(const Tensor& x, const Tensor& w_in, const Tensor& w_out,
                            const OptionalTensor& gate, const OptionalTensor& add_to,
                            const IntOptions& ints, const FloatOptions& reals) {
  return {run(x, w_in, w_out, gate, add_to, ints, reals, nullptr)};
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape&, const Shape&, const OptionalShape&,
                                const OptionalShape&) {
  return {x};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&,
                                   const OptionalDataType&, const OptionalDataType&) {
  return {x};
}

}  // namespace paddle_moe::shared_expert

namespace paddle_moe::trainable_shared_expert {

enum Input { kX, kWIn, kWOut, kGate, kAddTo };

std::vector<Tensor> forward(const Tensor& x, const Tensor& w_in, const Tensor& w_out,
                            const Tensor& gate, const Tensor& add_to, const IntOptions& ints,
                            const FloatOptions& reals) {
  const Training training(ints);
  Tensor z;
  const Tensor y =
      shared_expert::run(x, w_in, w_out, training.given(kGate, gate),
                         training.given(kAddTo, add_to), training.own, reals, training.keep_in(&z));
  return {y, or_one_row(z, x, w_in)};
}

std::vector<Tensor> backward(const Tensor& x, const Tensor& w_in, const Tensor& w_out,
                             const Tensor& gate, const Tensor& add_to, const Tensor& z,
                             const Tensor& dy, const IntOptions& ints, const FloatOptions& reals) {
  const Training training(ints);
  const Device device("x", x);
  check_gradient(device, dy, x.shape(), x.dtype());
  const ExpertGradients d = shared_gradients(
      device, {w_in, w_out, training.given(kGate, gate), activation_option(training.own, 0, reals)},
      x, dy, training.kept(z),
      {training.wants(kX), training.wants(kGate), training.wants(kWIn), training.wants(kWOut)});
  // A copy, because Paddle adds to gradients in place.
  const Tensor d_add_to =
      training.wants(kAddTo) ? sum_as(device, x.shape(), x.dtype(), dy) : Tensor();
  return or_stand_ins(
      device, {{d.x, x}, {d.w_in, w_in}, {d.w_out, w_out}, {d.weights, gate}, {d_add_to, add_to}});
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape& w_in, const Shape&, const Shape&,
                                const Shape&) {
  return {x, kept_shape(w_in)};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&,
                                   const DataType&, const DataType&) {
  return {x, x};
}

}  // namespace paddle_moe::trainable_shared_expert

PADDLE_MOE_OP(shared_expert)
    .Inputs({"x", "w_in", "w_out", paddle::Optional("gate"), paddle::Optional("add_to")})
    .Outputs({"y"});
PADDLE_MOE_OP(trainable_shared_expert)
    .Inputs({"x", "w_in", "w_out", "gate", "add_to"})
    .Outputs({"y", "z"});
PADDLE_MOE_GRAD_OP(trainable_shared_expert)
    .Inputs({"x", "w_in", "w_out", "gate", "add_to", "z", paddle::Grad("y")})
    .Outputs(paddle_moe::gradients_of({"x", "w_in", "w_out", "gate", "add_to"}));
