// fused_experts on quantised weights, whose values and scales are in kernel order.
// int options:   format, H, I, activation
// float options: capacity factor (0: drop nothing)
#include "ops/support/experts.h"

namespace paddle_moe::quantized_experts {

std::vector<Tensor> forward(const Tensor& x, const Tensor& expert_ids, const Tensor& weights,
                            const Tensor& w_in, const Tensor& w_out, const OptionalTensor& b_in,
                            const OptionalTensor& b_out, const Tensor& w_in_scales,
                            const Tensor& w_out_scales, const IntOptions& ints,
                            const FloatOptions& reals) {
  const FeedForward experts{w_in,
                            w_out,
                            b_in,
                            b_out,
                            activation_option(ints, 3, reals, 1),
                            quantization_options(ints, 0, w_in_scales, w_out_scales)};
  return {check_and_run_experts(x, {weights, expert_ids}, experts, option(reals, 0, 0.f), nullptr)};
}

std::vector<Tensor> backward(const Tensor&, const Tensor&, const Tensor&, const IntOptions&,
                             const FloatOptions&) {
  refuse_gradient();
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape&, const Shape&, const Shape&,
                                const Shape&, const OptionalShape&, const OptionalShape&,
                                const Shape&, const Shape&) {
  return {x};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&,
                                   const DataType&, const DataType&, const OptionalDataType&,
                                   const OptionalDataType&, const DataType&, const DataType&) {
  return {x};
}

}  // namespace paddle_moe::quantized_experts

PADDLE_MOE_OP(quantized_experts)
    .Inputs({"x", "expert_ids", "weights", "w_in", "w_out", paddle::Optional("b_in"),
             paddle::Optional("b_out"), "w_in_scales", "w_out_scales"})
    .Outputs({"y"});
PADDLE_MOE_GRAD_OP(quantized_experts)
    .Inputs({"x", "weights", paddle::Grad("y")})
    .Outputs(paddle_moe::gradients_of({"x", "weights"}));
