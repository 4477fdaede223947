// x [..., H], w_in [H,2I] or [H,I], w_out [I,H], gate [1,H], add_to like x → y like x.
// int options: activation
#include "ops/support/experts.h"
#include "ops/support/register.h"

namespace paddle_moe::shared_expert {

std::vector<Tensor> forward(const Tensor& x, const Tensor& w_in, const Tensor& w_out,
                            const OptionalTensor& gate, const OptionalTensor& add_to,
                            const IntOptions& ints, const FloatOptions&) {
  const Device device("x", x);
  check_floats("x", x);
  check_matrix("x", x);
  const SharedExpert expert{w_in, w_out, gate, activation_option(ints, 0)};
  expert.check(device, x);
  CombineParams routed;
  if (add_to) {
    check_like_x(device, "add_to", *add_to, x);
    check_shape("add_to", *add_to, x.shape(), "[..., H]");
    routed.rows = floats(add_to);
    routed.map.choices = 1;
  }
  return {combine(device, x, routed, expert.run(device, x))};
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

PADDLE_MOE_OP(shared_expert)
    .Inputs({"x", "w_in", "w_out", paddle::Optional("gate"), paddle::Optional("add_to")})
    .Outputs({"y"});
