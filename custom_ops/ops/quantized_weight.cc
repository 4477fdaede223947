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
                                             const Sizes& scales) {
  return {device.empty(values.shape(), DataType::UINT8),
          device.empty(scales.shape(), DataType::FLOAT32)};
}

inline QuantizedArrays arrays(const Tensor& values, const Tensor& scales) {
  return {uint8s(values), float32s(scales)};
}

}  // namespace paddle_moe

// w → values and scales in the stored form.
namespace paddle_moe::quantize_weight {

// A weight that is not finite makes its scale NaN. The host looks whenever that costs no wait.
void check_finite(const Device& device, const Tensor& scales, const QuantizedShapes& shapes) {
  if (device.is_gpu() && !checks_device_faults()) return;
  const Tensor host = on_host(scales);
  const float *begin = float32s(host), *end = begin + host.numel();
  const float* bad = std::find_if(begin, end, [](float scale) { return std::isnan(scale); });
  if (bad == end) return;
  if (shapes.stack == kUnstacked) refuse("w must be finite, got NaN or infinity");
  refuse("w must be finite, got NaN or infinity in expert ",
         (bad - begin) / (host.numel() / shapes.stack));
}

std::vector<Tensor> forward(const Tensor& w, const IntOptions& ints, const FloatOptions&) {
  const Device device("w", w);
  const QuantizedShapes shapes = weight_options(ints);
  const StoredForm& form = shapes.form;
  check_floats("w", w);
  check_shape("w", w, shapes.unquantized(), "[E, in, out] or [in, out]");
  const auto stored = values_and_scales(device, shapes.stored_values(), shapes.stored_scales());
  const Tensor extremes = device.empty({form.block_count(form.shape_n)}, DataType::FLOAT32);
  const auto [values, scales] = arrays(stored[0], stored[1]);
  device.launch(Conversion{FindExtremes{form, floats(w), float32s(extremes)}});
  device.launch(Conversion{FindScales{form, float32s(extremes), scales}});
  check_finite(device, stored[1], shapes);
  device.launch(Conversion{EncodeWeights{form, floats(w), scales, values}});
  return stored;
}

std::vector<Shape> infer_shapes(const Shape&, const IntOptions& ints, const FloatOptions&) {
  const QuantizedShapes shapes = weight_options(ints);
  return {shapes.stored_values().shape(), shapes.stored_scales().shape()};
}

std::vector<DataType> infer_dtypes(const DataType&) { return {DataType::UINT8, DataType::FLOAT32}; }

}  // namespace paddle_moe::quantize_weight

// The stored form → kernel order.
namespace paddle_moe::order_weight {

std::vector<Tensor> forward(const Tensor& values, const Tensor& scales, const IntOptions& ints,
                            const FloatOptions&) {
  const Device device("values", values);
  const QuantizedShapes shapes = weight_options(ints);
  if (shapes.form.format == Format::kFp8) {
    check_e4m3("values", values);
  } else {
    check_dtype("values", values, {DataType::UINT8, DataType::INT8});
  }
  check_shape("values", values, shapes.stored_values(), "of the stored form");
  check_scales(device, "scales", scales, shapes.stored_scales(), "of the stored form");
  const auto ordered = values_and_scales(device, shapes.values(), shapes.scales());
  device.launch(Conversion{
      ToKernelOrder{shapes.form, arrays(values, scales), arrays(ordered[0], ordered[1])}});
  return ordered;
}

std::vector<Shape> infer_shapes(const Shape&, const Shape&, const IntOptions& ints,
                                const FloatOptions&) {
  const QuantizedShapes shapes = weight_options(ints);
  return {shapes.values().shape(), shapes.scales().shape()};
}

std::vector<DataType> infer_dtypes(const DataType& values, const DataType&) {
  return quantize_weight::infer_dtypes(values);
}

}  // namespace paddle_moe::order_weight

// Kernel order → the stored form.
namespace paddle_moe::store_weight {

std::vector<Tensor> forward(const Tensor& values, const Tensor& scales, const IntOptions& ints,
                            const FloatOptions&) {
  const Device device("values", values);
  const QuantizedShapes shapes = weight_options(ints);
  shapes.check_kernel_order(device, "values", values, "scales", scales);
  const auto stored = values_and_scales(device, shapes.stored_values(), shapes.stored_scales());
  device.launch(
      Conversion{ToStoredForm{shapes.form, arrays(values, scales), arrays(stored[0], stored[1])}});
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
  device.launch(Conversion{DecodeWeights{shapes.form, arrays(values, scales), writable(w)}});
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
