// shared_expert on quantised weights, whose values and scales are in kernel order.
// int options: format, H, I, activation
#include "ops/support/experts.h"

namespace paddle_moe::quantized_shared_expert {

std::vector<Tensor> forward(const Tensor& x, const Tensor& w_in, const Tensor& w_out,
                            const OptionalTensor& gate, const OptionalTensor& add_to,
                            const Tensor& w_in_scales, const Tensor& w_out_scales,
                            const IntOptions& ints, const FloatOptions& reals) {
  const SharedExpert expert{w_in, w_out, gate, activation_option(ints, 3, reals),
                            quantization_options(ints, 0, w_in_scales, w_out_scales)};
  return {check_and_run_shared(x, expert, add_to, nullptr)};
}

std::vector<Tensor> backward(const Tensor&, const Tensor&, const IntOptions&,
                             const FloatOptions& reals) {
  refuse_gradient();
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape&, const Shape&, const OptionalShape&,
                                const OptionalShape&, const Shape&, const Shape&) {
  return {x};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&,
                                   const OptionalDataType&, const OptionalDataType&,
                                   const DataType&, const DataType&) {
  return {x};
}

}  // namespace paddle_moe::quantized_shared_expert

PADDLE_MOE_OP(quantized_shared_expert)
    .Inputs({"x", "w_in", "w_out", paddle::Optional("gate"), paddle::Optional("add_to"),
             "w_in_scales", "w_out_scales"})
    .Outputs({"y"});
PADDLE_MOE_GRAD_OP(quantized_shared_expert)
    .Inputs({"x", paddle::Grad("y")})
    .Outputs({paddle::Grad("x")});
