// Quantised weights as tensors, and what the ops on them share.
#pragma once

#include "kernels/formats/stored.h"
#include "kernels/routing/route.h"
#include "ops/support/fp8_rows.h"
#include "ops/support/register.h"

namespace paddle_moe {

inline Format format_option(const IntOptions& ints, size_t index) {
  const int code = option(ints, index, 0);
  check_range("the format's code", code, 1, static_cast<int>(Format::kCount) - 1);
  return static_cast<Format>(code);
}

// The shapes of a quantised weight [E,in,out], or [in,out] if `stack` is kUnstacked.
struct QuantizedShapes {
  QuantizedShapes(Format format, int stack, int shape_k, int shape_n, int halves)
      : form{format, std::max(stack, 1), shape_k, shape_n, halves}, stack(stack) {
    check_range("the number of experts", stack, kUnstacked, kMaxExperts);
    check_range("a quantised weight's inputs", shape_k, 1, kMaxWidth);
    check_range("a quantised weight's outputs", int64_t{shape_n} * halves, 1, kMaxWidth);
  }

  Sizes unquantized() const { return stacked(stack, {form.shape_k, form.outputs()}); }
  Sizes stored_values() const { return stacked(stack, {form.outputs(), form.row_bytes()}); }
  Sizes stored_scales() const { return stacked(stack, {form.scale_rows(), form.scale_columns()}); }

  // In kernel order.
  Sizes values() const {
    const KernelOrder order = form.kernel_order();
    if (form.format == Format::kFp8)
      return stacked(stack, {form.halves, form.shape_n, order.shape_k});
    return stacked(stack, {order.tiles(), order.blocks(), order.tile_bytes() / order.blocks()});
  }

  Sizes scales() const {
    const KernelOrder order = form.kernel_order();
    if (form.format == Format::kFp8)
      return stacked(stack, {form.halves, form.scale_rows() / form.halves, order.blocks()});
    return stacked(stack, {order.tiles(), order.feature_scales(), KernelOrder::kTileColumns});
  }

  void check_kernel_order(const Device& device, const char* values_name, const Tensor& given_values,
                          const char* scales_name, const Tensor& given_scales) const {
    device.check_here(values_name, given_values);
    check_dtype(values_name, given_values, {DataType::UINT8});
    check_shape(values_name, given_values, values(), "of the kernel order");
    check_scales(device, scales_name, given_scales, scales(), "of the kernel order");
  }

  StoredForm form;
  int stack;
};

// The gradient op of every quantised op. With none, Paddle would silently give no gradient.
[[noreturn]] inline void refuse_gradient() {
  refuse("quantised experts are for inference and have no gradient: train the unquantised ones, ",
         "or detach the result");
}

}  // namespace paddle_moe
