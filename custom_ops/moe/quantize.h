// Quantises rows, and converts weights between floats, the stored form and kernel order.
#pragma once

#include "kernels/formats/quantized_rows.h"
#include "kernels/gemm/gemm.h"
#include "moe/matrix.h"

namespace paddle_moe {

inline Shape row_scales_shape(const Shape& x) {
  const int64_t width = last_axis(x);
  return with_last(x, width < 0 ? -1 : ceil_div(width, kScaleBlock));
}

// Room for the rows that a GEMM in `format` reads. The values and the scales share `storage`.
inline QuantizedRows allocate_rows(const Device& device, Format format, int count, int width,
                                   bool is_sorted, Tensor* storage) {
  const int64_t bytes = int64_t{count} * quantized_width(width);
  const int64_t scales = RowScales::padded(count) * ceil_div(width, kScaleBlock);
  *storage = device.empty({bytes + scales * int64_t{sizeof(float)}}, DataType::UINT8);
  float* data = reinterpret_cast<float*>(uint8s(*storage) + bytes);
  return {uint8s(*storage),
          is_sorted ? RowScales::by_block(data, count) : RowScales::by_row(data, width),
          has_ue8m0_rows(format)};
}

// x's rows, quantised for a GEMM in `format`.
inline QuantizedRows quantize_for(const Device& device, Format format, const Tensor& x,
                                  Tensor* storage) {
  const auto [rows, width] = check_matrix("x", x);
  const QuantizedRows out = allocate_rows(device, format, rows, width, false, storage);
  device.launch(QuantizeRowsParams{floats(x), out, rows, width});
  return out;
}

// Checks rows that the caller has quantised for a GEMM in `format`.
inline QuantizedRows given_rows(const Device& device, Format format, const Tensor& values,
                                const Tensor& scales) {
  if (!quantizes_input(format))
    refuse("x may be FP8 values and scales only if the weights are in FP8 too");
  check_e4m3("x's values", values);
  const int width = check_matrix("x's values", values).width;
  if (quantized_width(width) != width)
    refuse("in FP8, the last axis of x must be a multiple of 16, got ", width);
  device.check_here("x's scales", scales);
  check_dtype("x's scales", scales, {DataType::FLOAT32});
  if (const Shape shape = row_scales_shape(values.shape()); scales.shape() != shape) {
    refuse("x's scales must have shape ", text(shape), ", one for each 128 values of a row, got ",
           text(scales.shape()));
  }
  return {uint8s(values), RowScales::by_row(float32s(scales), width)};
}

// Returns values like x, without the padding that the GEMMs want, and scales.
inline Tensors quantized_rows(const Device& device, const Tensor& x, bool is_ue8m0) {
  check_floats("x", x);
  const auto [rows, width] = check_matrix("x", x);
  const Tensor values = device.empty(x.shape(), DataType::UINT8);
  const Tensor scales = device.empty(row_scales_shape(x.shape()), DataType::FLOAT32);
  if (rows == 0) return {values, scales};
  const bool pads = quantized_width(width) != width;
  const Tensor padded =
      pads ? device.empty({rows, quantized_width(width)}, DataType::UINT8) : values;
  const QuantizedRows out{uint8s(padded), RowScales::by_row(float32s(scales), width), is_ue8m0};
  device.launch(QuantizeRowsParams{floats(x), out, rows, width});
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
    const Arrays stored = allocate(shapes_.stored_values(), shapes_.stored_scales(), w);
    convert(Conversion::kQuantize, w, stored, {});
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
    shapes_.check_scales(device_, "scales", scales, shapes_.stored_scales(), "of the stored form");
    const Arrays ordered = allocate(shapes_.values(), shapes_.scales(), scales);
    convert(Conversion::kOrder, kAbsent, {values, scales}, ordered);
    return {ordered.values, ordered.scales};
  }

  // From kernel order to the stored form.
  Tensors store(const Tensor& values, const Tensor& scales) const {
    shapes_.check_kernel_order(device_, "values", values, "scales", scales);
    const Arrays stored = allocate(shapes_.stored_values(), shapes_.stored_scales(), scales);
    convert(Conversion::kStore, kAbsent, stored, {values, scales});
    return {stored.values, stored.scales};
  }

  // From kernel order to floats. An expert whose entry in `counts` is 0 is left unwritten.
  Tensor dequantize(const Tensor& values, const Tensor& scales, DataType dtype,
                    const int32_t* counts = nullptr) const {
    shapes_.check_kernel_order(device_, "values", values, "scales", scales);
    const Tensor w = device_.empty(shapes_.unquantized().shape(), dtype);
    convert(Conversion::kDequantize, w, {}, {values, scales}, counts);
    return w;
  }

 private:
  struct Arrays {
    Tensor values, scales;

    QuantizedArrays pointers() const {
      return values.defined() ? QuantizedArrays{uint8s(values), address(scales)}
                              : QuantizedArrays{};
    }
  };

  Arrays allocate(const Sizes& values, const Sizes& scales, const Tensor& source) const {
    return {device_.empty(values.shape(), DataType::UINT8),
            device_.empty(scales.shape(), shapes_.scale_dtype(source.dtype()))};
  }

  void convert(Conversion conversion, const Tensor& w, const Arrays& stored, const Arrays& ordered,
               const int32_t* counts = nullptr) const {
    ConversionParams params{conversion,
                            shapes_.format,
                            std::max(shapes_.stack, 1),
                            shapes_.shape,
                            w.defined() ? writable(w) : MutableFloats{},
                            stored.pointers(),
                            ordered.pointers(),
                            floats((stored.values.defined() ? stored : ordered).scales).dtype,
                            counts};
    const auto scratch = device_.provide_scratch(&params);
    device_.launch(params);
  }

  // A weight that is not finite makes its scale NaN. By default the host does not wait for a GPU to
  // look for one.
  void check_finite(const Tensor& scales) const {
    if (device_.is_gpu() && !checks_device_faults()) return;
    const Tensor host = on_host(scales);
    const int64_t bad = first_nan_scale(shapes_.format, floats(host), host.numel());
    if (bad == host.numel()) return;
    if (shapes_.stack == kUnstacked) refuse("w must be finite, got NaN or infinity");
    refuse("w must be finite, got NaN or infinity in expert ",
           bad / (host.numel() / shapes_.stack));
  }

  const Device& device_;
  const QuantizedShapes shapes_;
};

// The matrix as floats of `dtype`, for the experts that have rows. A quantised one gives a passing
// copy, which the caller should free before it asks for another.
inline Tensor as_floats(const Device& device, const ExpertMatrix& matrix, DataType dtype,
                        const Segments& segments) {
  if (!matrix.is_quantized()) return matrix.values;
  const int stack = segments.counts ? segments.experts : kUnstacked;
  return WeightConversion(device, {matrix.format, stack, matrix.shape})
      .dequantize(matrix.values, matrix.scales, dtype, segments.counts);
}

}  // namespace paddle_moe
