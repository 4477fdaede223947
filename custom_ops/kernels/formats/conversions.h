// Conversions of weights between floats, the stored form and kernel order.
//
// The stored form depends on no card and never changes. Its values are [E,columns,⌈K·bits/8⌉]. A
// row is a stream of bits, lowest first. Any zero points follow the codes in their row, as an int8
// for each group. Its scales are [E,halves·groups along n,groups along K].
#pragma once

#include "kernels/common/target.h"
#include "kernels/formats/formats.h"

namespace paddle_moe {

// The sizes of one expert's arrays in a quantised format.
struct QuantizedLayout {
  int stored_values[2], stored_scales[2];
  Axes values, scales;    // in kernel order
  bool has_byte_scales;   // uint8 instead of float32
  bool has_float8_codes;  // the stored values may come as float8_e4m3fn instead of int8
};

// The order that a conversion makes. Zeros pad K as they pad quantised rows.
template <class F>
typename F::Order converted_order(MatrixShape shape, Variant variant) {
  if (F::kQuantizesInput) shape.shape_k = quantized_width(shape.shape_k);
  return typename F::Order(shape, variant);
}

inline QuantizedLayout layout_of(Format format, MatrixShape shape) {
  return with_quantized_format(format, [&](auto f) -> QuantizedLayout {
    using F = decltype(f);
    const Variant variant = variant_of(format);
    const auto order = converted_order<F>(shape, variant);
    const int group_k = Groups<F>::inputs(variant);
    const int groups = group_k ? ceil_div(shape.shape_k, group_k) : 1;
    const int code_bytes = ceil_div(int64_t{shape.shape_k} * F::kBits, 8);
    return {{shape.columns(), code_bytes + (variant.has_zero_points ? groups : 0)},
            {shape.halves * ceil_div(shape.shape_n, Groups<F>::columns(variant)), groups},
            order.value_axes(),
            order.scale_axes(),
            sizeof(typename F::Scale) == 1,
            std::is_same_v<F, Fp8>};
  });
}

// The index of the first scale that stands for NaN, or `count`. The scales are on the host.
inline int64_t first_nan_scale(Format format, Floats scales, int64_t count) {
  return with_quantized_format(format, [&](auto f) {
    int64_t i = 0;
    while (i < count &&
           !std::isnan(f.factor(Groups<decltype(f)>::load(scales.data, scales.dtype, i))))
      ++i;
    return i;
  });
}

enum class Conversion {
  kQuantize,    // w → stored; a weight that is not finite makes its scale NaN
  kOrder,       // stored → ordered
  kStore,       // ordered → stored
  kDequantize,  // ordered → w
};

struct QuantizedArrays {
  uint8_t* values = nullptr;
  void* scales = nullptr;
};

struct ConversionParams {
  Conversion conversion;
  Format format;
  int experts;
  MatrixShape shape;
  MutableFloats w;  // [E,K,columns]
  QuantizedArrays stored, ordered;
  DType scale_dtype;                // with kScalesFollowX
  const int32_t* counts = nullptr;  // [E], optional; dequantising skips an expert whose count is 0
  void* scratch = nullptr;          // scratch_bytes()
};

// The inputs of one column that a thread converts. No scale's group ends inside them.
inline int conversion_block_k(Format format) {
  const int group_k = with_quantized_format(
      format, [&](auto f) { return Groups<decltype(f)>::inputs(variant_of(format)); });
  return group_k ? group_k : kScaleBlock;
}

// Quantising keeps the range of each such block.
inline size_t scratch_bytes(const ConversionParams& p, const Target&) {
  if (p.conversion != Conversion::kQuantize) return 0;
  return sizeof(Range) * p.experts * p.shape.columns() *
         ceil_div(p.shape.shape_k, conversion_block_k(p.format));
}

Status run(const ConversionParams& params, const Cpu& cpu);
Status run(const ConversionParams& params, const Gpu& gpu);

}  // namespace paddle_moe
