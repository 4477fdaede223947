// The list of weight formats. Each has a folder, whose format.h says what its bits mean. Its other
// files say how the tuned kernels read it. A quantised format F has:
//
//   kBits               the bits of a code
//   kGroupK, kGroupN    the inputs and the columns that share a scale; 0 means all inputs
//   kQuantizesInput     whether x is quantised too (quantized_rows.h)
//   Scale               the type of a stored scale, with factor(scale) and kNanScale
//   scale_for(extreme)  a group's scale, from its weight that is furthest from zero
//   encode, decode      between a weight and its code
//   Order               the kernel order: where the kernels find each code and scale
//
// It may also set kIsForBfloat16<F> (weights.h).
#pragma once

#include "kernels/common/type_list.h"
#include "kernels/formats/bf12/format.h"
#include "kernels/formats/fp8/format.h"
#include "kernels/formats/integer/format.h"
#include "kernels/formats/mxfp4/format.h"
#include "kernels/formats/unquantized/format.h"

namespace paddle_moe {

// Their codes count from 1. Exported models store the codes, and weights in each format's kernel
// order, so only append.
using QuantizedFormats = TypeList<Fp8, Int8, Int4, Mxfp4, Bf12>;

constexpr int kFormatCount = 1 + QuantizedFormats::kSize;

// These return f(a value of the format's type).
template <class F>
auto with_quantized_format(Format format, F&& f) {
  return with_type_at(QuantizedFormats{}, static_cast<int>(format) - 1, f);
}

template <class F>
auto with_format(Format format, F&& f) {
  return format == Format::kUnquantized ? f(Unquantized{}) : with_quantized_format(format, f);
}

// Weights with the same codes and scales as quantised rows, which is DeepGEMM's block FP8.
constexpr Format kBlockScaledFormat{1};

inline bool quantizes_input(Format format) {
  return with_format(format, [](auto f) { return decltype(f)::kQuantizesInput; });
}

inline bool is_for_bfloat16(Format format) {
  return with_format(format, [](auto f) { return kIsForBfloat16<decltype(f)>; });
}

}  // namespace paddle_moe
