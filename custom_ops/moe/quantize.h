// Quantises rows, and converts weights between floats, the stored form and kernel order.
#pragma once

#include "kernels/formats/quantized_rows.h"
#include "moe/matrix.h"

namespace paddle_moe {

inline Shape row_scales_shape(const Shape& x) {
  const int64_t width = last_axis(x);
  return with_last(x, width < 0 ? -1 : ceil_div(width, kScaleBlock));
}

// Returns values like x, without the padding that the GEMMs want, and scales.
inline Tensors quantized_rows(const Device& device, const Tensor& x) {
  check_floats("x", x);
  const auto [rows, width] = check_matrix("x", x);
  const Tensor values = device.empty(x.shape(), DataType::UINT8);
  const Tensor scales = device.empty(row_scales_shape(x.shape()), DataType::FLOAT32);
  if (rows == 0) return {values, scales};
  const bool pads = quantized_width(width) != width;
  const Tensor padded =
      pads ? device.empty({rows, quantized_width(width)}, DataType::UINT8) : values;
  device.launch(QuantizeRowsParams{
      floats(x), {uint8s(padded), RowScales::by_row(float32s(scales), width)}, rows, width});
  if (pads) device.launch(TrimRowsParams{uint8s(padded), uint8s(values), rows, width});
  return {values, scales};
}

// Each conversion checks its inputs, and returns values and scales, or w.
class WeightConversion {
 public:
  WeightConversion(const Device& device, const QuantizedShapes& shapes)
      : device_(device), shapes_(shapes) {}

  // From floats to the stored form.
  Tensors quantize(const Tensor& w) const {
    check_floats("w", w);
    if (is_for_bfloat16(shapes_.format))
      check_dtype("w", w, {DataType::BFLOAT16}, ", since this format keeps only 7 mantissa bits");
    check_shape("w", w, shapes_.unquantized(), "[E, in, out] or [in, out]");
    const Arrays stored = allocate(shapes_.stored_values(), shapes_.stored_scales());
    convert(Conversion::kQuantize, w, stored.pointers(), {});
    check_finite(stored.scales);
    return {stored.values, stored.scales};
  }

  // From the stored form to kernel order.
  Tensors order(const Tensor& values, const Tensor& scales) const {
    if (shapes_.layout.has_float8_codes) {
      check_e4m3("values", values);
    } else {
      check_dtype("values", values, {DataType::UINT8, DataType::INT8});
    }
    check_shape("values", values, shapes_.stored_values(), "of the stored form");
    check_scales(device_, "scales", scales, shapes_.stored_scales(), "of the stored form",
                 shapes_.scale_dtype());
    const Arrays ordered = allocate(shapes_.values(), shapes_.scales());
    convert(Conversion::kOrder, kAbsent, Arrays{values, scales}.pointers(), ordered.pointers());
    return {ordered.values, ordered.scales};
  }

  // From kernel order to the stored form.
  Tensors store(const Tensor& values, const Tensor& scales) const {
    shapes_.check_kernel_order(device_, "values", values, "scales", scales);
    const Arrays stored = allocate(shapes_.stored_values(), shapes_.stored_scales());
    convert(Conversion::kStore, kAbsent, stored.pointers(), Arrays{values, scales}.pointers());
    return {stored.values, stored.scales};
  }

  // From kernel order to floats.
  Tensor dequantize(const Tensor& values, const Tensor& scales, DataType dtype) const {
    shapes_.check_kernel_order(device_, "values", values, "scales", scales);
    const Tensor w = device_.empty(shapes_.unquantized().shape(), dtype);
    convert(Conversion::kDequantize, w, {}, Arrays{values, scales}.pointers());
    return w;
  }

 private:
  struct Arrays {
    Tensor values, scales;

    QuantizedArrays pointers() const { return {uint8s(values), address(scales)}; }
  };

  Arrays allocate(const Sizes& values, const Sizes& scales) const {
    return {device_.empty(values.shape(), DataType::UINT8),
            device_.empty(scales.shape(), shapes_.scale_dtype())};
  }

  void convert(Conversion conversion, const Tensor& w, QuantizedArrays stored,
               QuantizedArrays ordered) const {
    ConversionParams params{conversion,
                            shapes_.format,
                            std::max(shapes_.stack, 1),
                            shapes_.shape,
                            w.defined() ? writable(w) : MutableFloats{},
                            stored,
                            ordered};
    const auto scratch = device_.provide_scratch(&params);
    device_.launch(params);
  }

  // A weight that is not finite makes its scale NaN. By default the host does not wait for a GPU to
  // look for one.
  void check_finite(const Tensor& scales) const {
    if (device_.is_gpu() && !checks_device_faults()) return;
    const Tensor host = on_host(scales);
    const int64_t bad = first_nan_scale(shapes_.format, address(host), host.numel());
    if (bad == host.numel()) return;
    if (shapes_.stack == kUnstacked) refuse("w must be finite, got NaN or infinity");
    refuse("w must be finite, got NaN or infinity in expert ",
           bad / (host.numel() / shapes_.stack));
  }

  const Device& device_;
  const QuantizedShapes shapes_;
};

}  // namespace paddle_moe
