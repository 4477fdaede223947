// The experts' matrices as tensors, in any format. kernels/formats says what each format is.
#pragma once

#include "binding/device.h"
#include "kernels/formats/conversions.h"
#include "kernels/routing/route.h"
#include "moe/combine.h"

namespace paddle_moe {

// Paddle 2.6 has no FP8 dtype, so bytes stand in for it.
inline void check_e4m3(const char* name, const Tensor& values) {
  if (values.dtype() == DataType::UINT8) return;
  if (phi::DataTypeToString(values.dtype()) == "float8_e4m3fn") return;
  check_dtype(name, values, {DataType::UINT8}, " or float8_e4m3fn");
}

inline void check_scales(const Device& device, const char* name, const Tensor& scales,
                         const Sizes& shape, const char* layout,
                         DataType dtype = DataType::FLOAT32) {
  device.check_here(name, scales);
  check_dtype(name, scales, {dtype});
  check_shape(name, scales, shape, layout);
}

inline void check_bias_shape(const char* name, const Tensor& bias, int64_t experts, int64_t width) {
  if (!has_shape(bias, {experts, 1, width})) {
    check_shape(name, bias, {experts, width}, "[E, 1, N] or [E, N]");
  }
}

inline void check_bias(const Device& device, const char* name, const Tensor& bias, const Tensor& x,
                       int64_t experts, int64_t width) {
  if (!bias.defined()) return;
  check_like_x(device, name, bias, x);
  check_bias_shape(name, bias, experts, width);
}

// The shapes of a quantised weight [E,in,out], or [in,out] if `stack` is kUnstacked.
struct QuantizedShapes {
  QuantizedShapes(Format format, int stack, MatrixShape shape)
      : format(format), stack(stack), shape(shape) {
    check_range("the number of experts", stack, kUnstacked, kMaxExperts);
    check_range("a quantised weight's inputs", shape.shape_k, 1, kMaxWidth);
    check_range("a quantised weight's outputs", int64_t{shape.shape_n} * shape.halves, 1,
                kMaxWidth);
    layout = layout_of(format, shape);
  }

  Sizes unquantized() const { return stacked(stack, {shape.shape_k, shape.columns()}); }
  Sizes stored_values() const {
    return stacked(stack, {layout.stored_values[0], layout.stored_values[1]});
  }
  Sizes stored_scales() const {
    return stacked(stack, {layout.stored_scales[0], layout.stored_scales[1]});
  }
  Sizes of(const Axes& axes) const {
    return stacked(stack, {axes.sizes[0], axes.sizes[1], axes.sizes[2]});
  }
  Sizes values() const { return of(layout.values); }
  Sizes scales() const { return of(layout.scales); }
  // `floats` is the dtype of the weight, or of the scales that were given.
  DataType scale_dtype(DataType floats) const {
    if (scales_follow_x(format)) return floats;
    return layout.has_byte_scales ? DataType::UINT8 : DataType::FLOAT32;
  }

  void check_scales(const Device& device, const char* name, const Tensor& given, const Sizes& sizes,
                    const char* form) const {
    if (scales_follow_x(format)) check_floats(name, given);
    paddle_moe::check_scales(device, name, given, sizes, form, scale_dtype(given.dtype()));
  }

  void check_kernel_order(const Device& device, const char* values_name, const Tensor& given_values,
                          const char* scales_name, const Tensor& given_scales) const {
    device.check_here(values_name, given_values);
    check_dtype(values_name, given_values, {DataType::UINT8});
    check_shape(values_name, given_values, values(), "of the kernel order");
    check_scales(device, scales_name, given_scales, scales(), "of the kernel order");
  }

  Format format;
  int stack;
  MatrixShape shape;
  QuantizedLayout layout;
};

// LoRA: an expert's matrix acts as w + scale · a · b.
struct Adapter {
  Tensor a, b;  // [E,in,rank] and [E,rank,out]; both are undefined if there is none
  float scale = 0;

  bool exists() const { return a.defined() || b.defined(); }
  int rank() const { return last_size(a); }
};

// One matrix of each expert, with its bias.
struct ExpertMatrix {
  const Tensor& values;  // [E,in,out] or [in,out] if unquantised, and otherwise in kernel order
  const Tensor& bias = kAbsent;

  // Only a quantised matrix has these. Its values are padded, so they do not tell its shape.
  Format format = Format::kUnquantized;
  Tensor scales = {};
  MatrixShape shape = {};

  Adapter adapter = {};

  // The same matrix, where the values are in a quantised format. Scales that follow x are cast if
  // they have another dtype. What cannot be cast is left for the checks to refuse.
  ExpertMatrix quantized(const Device& device, const Tensor& x, Format format, Tensor scales,
                         MatrixShape shape) const {
    if (scales.dtype() != x.dtype() && scales_follow_x(format) && is_float(scales.dtype()) &&
        is_float(x.dtype())) {
      device.check_here("the scales", scales);
      check_matrix("the scales", scales);
      if (x.dtype() != DataType::FLOAT32 && scales.dtype() != DataType::FLOAT32)
        scales = sum_as(device, scales.shape(), DataType::FLOAT32, scales);
      scales = sum_as(device, scales.shape(), x.dtype(), scales);
    }
    return {values, bias, format, scales, shape};
  }

  bool is_quantized() const { return format != Format::kUnquantized; }
  int inputs() const { return is_quantized() ? shape.shape_k : last_size(values, 1); }
  int outputs() const { return is_quantized() ? shape.columns() : last_size(values); }

  Weights weights() const {
    return {
        address(values), kernel_dtype(values.dtype()), false,
        format,          variant_of(format),           is_quantized() ? address(scales) : nullptr};
  }

  void check_takes(const Tensor& x) const {
    if (!is_for_bfloat16(format)) return;
    check_dtype("x", x, {DataType::BFLOAT16, DataType::FLOAT32},
                ", since the experts' format is for bfloat16 models");
  }

  void check_adapter(const Device& device, const Tensor& x, int experts, const char* a_name,
                     const char* b_name) const {
    if (!adapter.exists()) return;
    if (!adapter.a.defined() || !adapter.b.defined())
      refuse("an adapter needs both ", a_name, " and ", b_name);
    check_like_x(device, a_name, adapter.a, x);
    check_like_x(device, b_name, adapter.b, x);
    check_weight_rank(a_name, adapter.a, 3, "[E, in, rank]");
    check_shape(a_name, adapter.a, {experts, inputs(), adapter.rank()}, "[E, in, rank]");
    check_shape(b_name, adapter.b, {experts, adapter.rank(), outputs()}, "[E, rank, out]");
    if (!std::isfinite(adapter.scale))
      refuse("the adapters' scale must be finite, got ", adapter.scale);
  }

  void check_quantized(const Device& device, int experts, const char* values_name,
                       const char* scales_name) const {
    QuantizedShapes(format, experts, shape)
        .check_kernel_order(device, values_name, values, scales_name, scales);
  }
};

}  // namespace paddle_moe
