// Conversions of a weight [E,in,out] or [in,out], between floats, the stored form and kernel order.
// int options: format, E (0: not stacked), in, out, gated; for dequantize_weight, then the dtype
#include "kernels/formats/conversions.h"
#include "ops/support/quantized.h"

namespace paddle_moe {

inline QuantizedShapes weight_options(const IntOptions& ints) {
  const int outputs = option(ints, 3, 0), halves = option(ints, 4, 0) ? 2 : 1;
  if (outputs % halves != 0) refuse("a gated weight must have an even last size, got ", outputs);
  return {format_option(ints, 0), option(ints, 1, 0), option(ints, 2, 0), outputs / halves, halves};
}

inline std::vector<Tensor> values_and_scales(const Device& device, const Sizes& values,
                                             const Sizes& scales, DataType scale_dtype) {
  return {device.empty(values.shape(), DataType::UINT8), device.empty(scales.shape(), scale_dtype)};
}

inline QuantizedArrays arrays(const Tensor& values, const Tensor& scales) {
  return {uint8s(values), address(scales)};
}

}  // namespace paddle_moe

// w → values and scales in the stored form.
namespace paddle_moe::quantize_weight {

// A weight that is not finite makes its scale NaN. The host looks whenever that costs no wait.
void check_finite(const Device& device, const Tensor& scales, const QuantizedShapes& shapes) {
  if (device.is_gpu() && !checks_device_faults()) return;
  const Tensor host = on_host(scales);
  const int64_t bad = first_nan_scale(shapes.format, address(host), host.numel());
  if (bad == host.numel()) return;
  if (shapes.stack == kUnstacked) refuse("w must be finite, got NaN or infinity");
  refuse("w must be finite, got NaN or infinity in expert ", bad / (host.numel() / shapes.stack));
}

std::vector<Tensor> forward(const Tensor& w, const IntOptions& ints, const FloatOptions&) {
  const Device device("w", w);
  const QuantizedShapes shapes = weight_options(ints);

  check_floats("w", w);
  check_shape("w", w, shapes.unquantized(), "[E, in, out] or [in, out]");
  const auto stored = values_and_scales(device, shapes.stored_values(), shapes.stored_scales(),
                                        shapes.scale_dtype());
  shapes.convert(device, Conversion::kQuantize, {address(w), kernel_dtype(w.dtype())},
                 arrays(stored[0], stored[1]), {});
  check_finite(device, stored[1], shapes);
  return stored;
}

std::vector<Shape> infer_shapes(const Shape&, const IntOptions& ints, const FloatOptions&) {
  const QuantizedShapes shapes = weight_options(ints);
  return {shapes.stored_values().shape(), shapes.stored_scales().shape()};
}

std::vector<DataType> infer_dtypes(const DataType&, const IntOptions& ints, const FloatOptions&) {
  return {DataType::UINT8, weight_options(ints).scale_dtype()};
}

}  // namespace paddle_moe::quantize_weight

// The stored form → kernel order.
namespace paddle_moe::order_weight {

std::vector<Tensor> forward(const Tensor& values, const Tensor& scales, const IntOptions& ints,
                            const FloatOptions&) {
  const Device device("values", values);
  const QuantizedShapes shapes = weight_options(ints);
  if (shapes.layout.has_float8_codes) {
    check_e4m3("values", values);
  } else {
    check_dtype("values", values, {DataType::UINT8, DataType::INT8});
  }
  check_shape("values", values, shapes.stored_values(), "of the stored form");
  check_scales(device, "scales", scales, shapes.stored_scales(), "of the stored form",
               shapes.scale_dtype());
  const auto ordered =
      values_and_scales(device, shapes.values(), shapes.scales(), shapes.scale_dtype());
  shapes.convert(device, Conversion::kOrder, {}, arrays(values, scales),
                 arrays(ordered[0], ordered[1]));
  return ordered;
}

std::vector<Shape> infer_shapes(const Shape&, const Shape&, const IntOptions& ints,
                                const FloatOptions&) {
  const QuantizedShapes shapes = weight_options(ints);
  return {shapes.values().shape(), shapes.scales().shape()};
}

std::vector<DataType> infer_dtypes(const DataType& values, const DataType&, const IntOptions& ints,
                                   const FloatOptions& reals) {
  return quantize_weight::infer_dtypes(values, ints, reals);
}

}  // namespace paddle_moe::order_weight

// Kernel order → the stored form.
namespace paddle_moe::store_weight {

std::vector<Tensor> forward(const Tensor& values, const Tensor& scales, const IntOptions& ints,
                            const FloatOptions&) {
  const Device device("values", values);
  const QuantizedShapes shapes = weight_options(ints);
  shapes.check_kernel_order(device, "values", values, "scales", scales);
  const auto stored = values_and_scales(device, shapes.stored_values(), shapes.stored_scales(),
                                        shapes.scale_dtype());
  shapes.convert(device, Conversion::kStore, {}, arrays(stored[0], stored[1]),
                 arrays(values, scales));
  return stored;
}

std::vector<Shape> infer_shapes(const Shape& values, const Shape&, const IntOptions& ints,
                                const FloatOptions& reals) {
  return quantize_weight::infer_shapes(values, ints, reals);
}

using order_weight::infer_dtypes;

}  // namespace paddle_moe::store_weight

// Kernel order → w.
namespace paddle_moe::dequantize_weight {

std::vector<Tensor> forward(const Tensor& values, const Tensor& scales, const IntOptions& ints,
                            const FloatOptions&) {
  const Device device("values", values);
  const QuantizedShapes shapes = weight_options(ints);
  shapes.check_kernel_order(device, "values", values, "scales", scales);
  Tensor w = device.empty(shapes.unquantized().shape(), dtype_option(ints, 5));
  shapes.convert(device, Conversion::kDequantize, writable(w), {}, arrays(values, scales));
  return {w};
}

std::vector<Shape> infer_shapes(const Shape&, const Shape&, const IntOptions& ints,
                                const FloatOptions&) {
  return {weight_options(ints).unquantized().shape()};
}

std::vector<DataType> infer_dtypes(const DataType&, const DataType&, const IntOptions& ints,
                                   const FloatOptions&) {
  return {dtype_option(ints, 5)};
}

}  // namespace paddle_moe::dequantize_weight

PADDLE_MOE_OP(quantize_weight).Inputs({"w"}).Outputs({"values", "scales"});
PADDLE_MOE_OP(order_weight)
    .Inputs({"values", "scales"})
    .Outputs({"ordered_values", "ordered_scales"});
PADDLE_MOE_OP(store_weight)
    .Inputs({"values", "scales"})
    .Outputs({"stored_values", "stored_scales"});
PADDLE_MOE_OP(dequantize_weight).Inputs({"values", "scales"}).Outputs({"w"});
