// x [..., P] → values, e4m3 as uint8 [..., P], and scales float32 [..., ⌈P/128⌉].
#include "kernels/formats/conversions.h"
#include "ops/support/quantized.h"

namespace paddle_moe::quantize_rows {

std::vector<Shape> infer_shapes(const Shape& x) {
  const int64_t width = axis(x, x.size() - 1);
  return {x, with_last(x, width < 0 ? -1 : ceil_div(width, kScaleBlock))};
}

std::vector<DataType> infer_dtypes(const DataType&) { return {DataType::UINT8, DataType::FLOAT32}; }

std::vector<Tensor> forward(const Tensor& x, const IntOptions&, const FloatOptions&) {
  const Device device("x", x);
  check_floats("x", x);
  const auto [rows, width] = check_matrix("x", x);
  const std::vector<Shape> shapes = infer_shapes(x.shape());
  const Tensor values = device.empty(shapes[0], DataType::UINT8);
  const Tensor scales = device.empty(shapes[1], DataType::FLOAT32);
  if (rows == 0) return {values, scales};
  const bool pads = quantized_width(width) != width;
  const Tensor padded =
      pads ? device.empty({rows, quantized_width(width)}, DataType::UINT8) : values;
  device.launch(QuantizeRowsParams{floats(x), {uint8s(padded), float32s(scales)}, rows, width});
  if (pads) device.launch(TrimRowsParams{uint8s(padded), uint8s(values), rows, width});
  return {values, scales};
}

std::vector<Tensor> backward(const Tensor&, const Tensor&, const IntOptions&, const FloatOptions&) {
  refuse_gradient();
}

}  // namespace paddle_moe::quantize_rows

PADDLE_MOE_OP(quantize_rows).Inputs({"x"}).Outputs({"values", "scales"});
PADDLE_MOE_GRAD_OP(quantize_rows)
    .Inputs({"x", paddle::Grad("scales")})
    .Outputs({paddle::Grad("x")});
