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
// It may also set the flags of weights.h, and specialise Groups<F> (groups.h).
#pragma once

#include "kernels/common/type_list.h"
#include "kernels/formats/bf12/format.h"
#include "kernels/formats/fp8/format.h"
#include "kernels/formats/grouped_int4/format.h"
#include "kernels/formats/integer/format.h"
#include "kernels/formats/mxfp4/format.h"
#include "kernels/formats/unquantized/format.h"

namespace paddle_moe {

template <class F>
struct Listed {
  Variant variant = {};
};

template <class... F>
struct FormatList {
  using Types = TypeList<F...>;

  constexpr FormatList(Listed<F>... listed) : variants{listed.variant...} {}

  Variant variants[sizeof...(F)];
};

// Their codes count from 1. Exported models store the codes, and weights in each format's kernel
// order, so only append.
constexpr FormatList kQuantizedFormats{Listed<Fp8>{},
                                       Listed<Int8>{},
                                       Listed<Int4>{},
                                       Listed<Mxfp4>{},
                                       Listed<Bf12>{},
                                       Listed<GroupedInt4>{{32}},
                                       Listed<GroupedInt4>{{64}},
                                       Listed<GroupedInt4>{{32, /*has_zero_points=*/true}},
                                       Listed<GroupedInt4>{{64, /*has_zero_points=*/true}},
                                       Listed<GroupedInt4>{{128, /*has_zero_points=*/true}},
                                       Listed<Fp8>{Fp8::kPerOutput},
                                       Listed<Fp8>{Fp8::kUe8m0}};

constexpr int kFormatCount = 1 + decltype(kQuantizedFormats)::Types::kSize;

inline Variant variant_of(Format format) {
  const int code = static_cast<int>(format);
  return code ? kQuantizedFormats.variants[code - 1] : Variant{};
}

// These return f(a value of the format's type).
template <class F>
auto with_quantized_format(Format format, F&& f) {
  return with_type_at(decltype(kQuantizedFormats)::Types{}, static_cast<int>(format) - 1, f);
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

inline bool has_ue8m0_rows(Format format) { return variant_of(format).is_ue8m0; }

inline bool scales_follow_x(Format format) {
  return with_format(format, [](auto f) { return kScalesFollowX<decltype(f)>; });
}

inline bool is_for_bfloat16(Format format) {
  return with_format(format, [](auto f) { return kIsForBfloat16<decltype(f)>; });
}

}  // namespace paddle_moe
