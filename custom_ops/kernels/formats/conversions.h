// Conversions of weights between floats, the stored form and kernel order.
//
// The stored form depends on no card and never changes. Its values are [E,columns,⌈K·bits/8⌉]. A
// row is a stream of bits, lowest first. Its scales are [E,halves·⌈n/kGroupN⌉,⌈K/kGroupK⌉].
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

template <class F>
MOE_HOST_DEVICE QuantizedLayout layout_of(MatrixShape shape) {
  const auto order = F::Order::of(shape);
  return {{shape.columns(), int(ceil_div(int64_t{shape.shape_k} * F::kBits, 8))},
          {shape.halves * ceil_div(shape.shape_n, F::kGroupN),
           ceil_div(shape.shape_k, F::kGroupK ? F::kGroupK : shape.shape_k)},
          order.value_axes(),
          order.scale_axes(),
          sizeof(typename F::Scale) == 1,
          std::is_same_v<F, Fp8>};
}

inline QuantizedLayout layout_of(Format format, MatrixShape shape) {
  return with_quantized_format(format, [&](auto f) { return layout_of<decltype(f)>(shape); });
}

// The index of the first scale that stands for NaN, or `count`. The scales are on the host.
inline int64_t first_nan_scale(Format format, const void* scales, int64_t count) {
  return with_quantized_format(format, [&](auto f) {
    const auto* typed = static_cast<const typename decltype(f)::Scale*>(scales);
    int64_t i = 0;
    while (i < count && !std::isnan(f.factor(typed[i]))) ++i;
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
  void* scratch = nullptr;  // scratch_bytes()
};

// The inputs of one column that a thread converts. No scale's group ends inside them.
template <class F>
constexpr int kBlockK = F::kGroupK ? F::kGroupK : kScaleBlock;

// Quantising keeps a float for each such block.
inline size_t scratch_bytes(const ConversionParams& p, const Target&) {
  if (p.conversion != Conversion::kQuantize) return 0;
  const int block_k = with_quantized_format(p.format, [](auto f) { return kBlockK<decltype(f)>; });
  return sizeof(float) * p.experts * p.shape.columns() * ceil_div(p.shape.shape_k, block_k);
}

Status run(const ConversionParams& params, const Cpu& cpu);
Status run(const ConversionParams& params, const Gpu& gpu);

}  // namespace paddle_moe
