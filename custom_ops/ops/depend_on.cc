// x, source → a copy of x that wants a gradient if source does. In a static graph, this leads the
// backward pass into a quantised op's gradient op, which cannot name an optional input itself.
#include "ops/support/combine.h"
#include "ops/support/quantized.h"

namespace paddle_moe::depend_on {

std::vector<Tensor> forward(const Tensor& x, const Tensor&, const IntOptions&,
                            const FloatOptions&) {
  const Device device("x", x);
  check_floats("x", x);
  check_matrix("x", x);
  return {sum_as(device, x.shape(), x.dtype(), x)};
}

std::vector<Tensor> backward(const Tensor&, const Tensor&, const IntOptions&, const FloatOptions&) {
  refuse_gradient();
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape&) { return {x}; }
std::vector<DataType> infer_dtypes(const DataType& x, const DataType&) { return {x}; }

}  // namespace paddle_moe::depend_on

PADDLE_MOE_OP(depend_on).Inputs({"x", "source"}).Outputs({"y"});
PADDLE_MOE_GRAD_OP(depend_on)
    .Inputs({"source", paddle::Grad("y")})
    .Outputs({paddle::Grad("source")});
