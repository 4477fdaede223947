// Quantised weights as tensors, and what the ops on them share.
#pragma once

#include "kernels/formats/conversions.h"
#include "kernels/routing/route.h"
#include "ops/support/fp8_rows.h"
#include "ops/support/register.h"

namespace paddle_moe {

inline Format format_option(const IntOptions& ints, size_t index) {
  const int code = option(ints, index, 0);
  check_range("the format's code", code, 1, kFormatCount - 1);
  return static_cast<Format>(code);
}

// The shapes of a quantised weight [E,in,out], or [in,out] if `stack` is kUnstacked.
struct QuantizedShapes {
  QuantizedShapes(Format format, int stack, int shape_k, int shape_n, int halves)
      : format(format), stack(stack), shape{shape_k, shape_n, halves} {
    check_range("the number of experts", stack, kUnstacked, kMaxExperts);
    check_range("a quantised weight's inputs", shape_k, 1, kMaxWidth);
    check_range("a quantised weight's outputs", int64_t{shape_n} * halves, 1, kMaxWidth);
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
  DataType scale_dtype() const {
    return layout.has_byte_scales ? DataType::UINT8 : DataType::FLOAT32;
  }

  void convert(const Device& device, Conversion conversion, MutableFloats w, QuantizedArrays stored,
               QuantizedArrays ordered) const {
    ConversionParams params{conversion, format, std::max(stack, 1), shape, w, stored, ordered};
    const auto scratch = device.provide_scratch(&params);
    device.launch(params);
  }

  void check_kernel_order(const Device& device, const char* values_name, const Tensor& given_values,
                          const char* scales_name, const Tensor& given_scales) const {
    device.check_here(values_name, given_values);
    check_dtype(values_name, given_values, {DataType::UINT8});
    check_shape(values_name, given_values, values(), "of the kernel order");
    check_scales(device, scales_name, given_scales, scales(), "of the kernel order", scale_dtype());
  }

  Format format;
  int stack;
  MatrixShape shape;
  QuantizedLayout layout;
};

// The gradient op of every quantised op. With none, Paddle would silently give no gradient.
[[noreturn]] inline void refuse_gradient() {
  refuse("quantised experts are for inference and have no gradient: train the unquantised ones, ",
         "or detach the result");
}

}  // namespace paddle_moe
