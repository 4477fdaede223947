// Conversions of a weight [E,in,out] or [in,out], and of rows.
#include "moe/quantize.h"

#include "ops/arguments.h"

// w → values and scales in the stored form.
namespace paddle_moe::quantize_weight {

MOE_INPUTS(w);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("w", in.w);
  return WeightConversion(device, weight_shapes(options)).quantize(in.w);
}

constexpr auto infer_shapes = [](const auto&, const auto& options) {
  const QuantizedShapes shapes = weight_shapes(options);
  return Shapes{shapes.stored_values().shape(), shapes.stored_scales().shape()};
};

DataTypes infer_dtypes(const Inputs<DataType>& in, const Options& options) {
  return {DataType::UINT8, weight_shapes(options).scale_dtype(in.w)};
}

MOE_OP(quantize_weight, values, scales);

}  // namespace paddle_moe::quantize_weight

// The stored form → kernel order.
namespace paddle_moe::order_weight {

MOE_INPUTS(values, scales);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("values", in.values);
  return WeightConversion(device, weight_shapes(options)).order(in.values, in.scales);
}

Shapes infer_shapes(const Inputs<Shape>&, const Options& options) {
  const QuantizedShapes shapes = weight_shapes(options);
  return {shapes.values().shape(), shapes.scales().shape()};
}

constexpr auto infer_dtypes = [](const auto& in, const auto& options) {
  return DataTypes{DataType::UINT8, weight_shapes(options).scale_dtype(in.scales)};
};

MOE_OP(order_weight, ordered_values, ordered_scales);

}  // namespace paddle_moe::order_weight

// Kernel order → the stored form.
namespace paddle_moe::store_weight {

MOE_INPUTS(values, scales);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("values", in.values);
  return WeightConversion(device, weight_shapes(options)).store(in.values, in.scales);
}

using order_weight::infer_dtypes, quantize_weight::infer_shapes;

MOE_OP(store_weight, stored_values, stored_scales);

}  // namespace paddle_moe::store_weight

// Kernel order → w.
namespace paddle_moe::dequantize_weight {

MOE_INPUTS(values, scales);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("values", in.values);
  const WeightConversion conversion(device, weight_shapes(options));
  return {conversion.dequantize(in.values, in.scales, dtype_of(options.dtype))};
}

Shapes infer_shapes(const Inputs<Shape>&, const Options& options) {
  return {weight_shapes(options).unquantized().shape()};
}

DataTypes infer_dtypes(const Inputs<DataType>&, const Options& options) {
  return {dtype_of(options.dtype)};
}

MOE_OP(dequantize_weight, w);

}  // namespace paddle_moe::dequantize_weight

// x [..., P] → values, e4m3 as uint8 [..., P], and scales float32 [..., ⌈P/128⌉].
namespace paddle_moe::quantize_rows {

MOE_INPUTS(x);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  return quantized_rows(Device("x", in.x), in.x, options.ue8m0);
}

Shapes infer_shapes(const Inputs<Shape>& in) { return {in.x, row_scales_shape(in.x)}; }

DataTypes infer_dtypes(const Inputs<DataType>&) { return {DataType::UINT8, DataType::FLOAT32}; }

MOE_OP(quantize_rows, values, scales);

MOE_GRAD_INPUTS(x, GRAD(scales));

constexpr auto backward = refuse_gradient;

MOE_GRAD_OP(quantize_rows, x);

}  // namespace paddle_moe::quantize_rows

// x, source → a copy of x that wants a gradient if source does. A quantised op's gradient op cannot
// name an optional input. In a static graph, this op makes the backward pass reach it all the same.
namespace paddle_moe::depend_on {

MOE_INPUTS(x, source);

Tensors forward(const Inputs<Tensor>& in, const Options&) {
  const Device device("x", in.x);
  check_floats("x", in.x);
  check_matrix("x", in.x);
  return {sum_as(device, in.x.shape(), in.x.dtype(), in.x)};
}

constexpr auto infer_shapes = like_x, infer_dtypes = like_x;

MOE_OP(depend_on, y);

MOE_GRAD_INPUTS(source, GRAD(y));

constexpr auto backward = refuse_gradient;

MOE_GRAD_OP(depend_on, source);

}  // namespace paddle_moe::depend_on
