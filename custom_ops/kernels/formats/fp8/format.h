// FP8: e4m3 codes, with a float32 scale for each block of 128 inputs by 128 columns, or for each
// column.
#pragma once

#include "kernels/common/codecs.h"
#include "kernels/formats/groups.h"
#include "kernels/formats/quantized_rows.h"

namespace paddle_moe {

struct Fp8 {
  static constexpr int kBits = 8, kGroupK = kScaleBlock, kGroupN = kScaleBlock;
  static constexpr bool kQuantizesInput = true;
  static constexpr Variant kPerOutput{0, false, true}, kUe8m0{0, false, false, true};

  using Scale = float;
  static constexpr Scale kNanScale = NAN;
  MOE_HOST_DEVICE static float factor(Scale scale) { return scale; }

  MOE_HOST_DEVICE static uint8_t encode(float weight, Scale scale) {
    return codec::E4m3::narrow(weight * (1.f / scale));
  }
  MOE_HOST_DEVICE static float decode(uint8_t code) { return codec::E4m3::widen(code); }

  // Values are [half,n,K] and scales [half,n/128,K/128] or [half,n,1]. K includes any padding.
  struct Order : MatrixShape {
    static constexpr bool kIsRowMajor = true;

    bool has_column_scales;

    MOE_HOST_DEVICE explicit Order(MatrixShape shape, Variant variant = {})
        : MatrixShape(shape), has_column_scales(variant.has_column_scales) {}

    MOE_HOST_DEVICE int padded_k() const { return shape_k; }
    MOE_HOST_DEVICE int padded_n() const { return shape_n; }
    MOE_HOST_DEVICE int blocks() const { return ceil_div(shape_k, kGroupK); }
    MOE_HOST_DEVICE Axes value_axes() const { return {halves, shape_n, shape_k}; }
    MOE_HOST_DEVICE Axes scale_axes() const {
      if (has_column_scales) return {halves, shape_n, 1};
      return {halves, ceil_div(shape_n, kGroupN), blocks()};
    }

    MOE_HOST_DEVICE int64_t byte_index(int half, int n, int k) const {
      return (int64_t{half} * shape_n + n) * shape_k + k;
    }

    MOE_HOST_DEVICE int64_t scale_index(int half, int n, int k) const {
      if (has_column_scales) return int64_t{half} * shape_n + n;
      return (int64_t{half} * ceil_div(shape_n, kGroupN) + n / kGroupN) * blocks() + k / kGroupK;
    }

    MOE_HOST_DEVICE void read_slice(const uint8_t* values, int half, int n, int k,
                                    uint8_t (&codes)[kSliceK]) const {
      for (int i = 0; i < lesser(shape_k - k, +kSliceK); ++i)
        codes[i] = values[byte_index(half, n, k + i)];
    }

    // code_at(n, k) gives any code of the half.
    template <class CodeAt>
    MOE_HOST_DEVICE void write_slice(uint8_t* values, int half, int n, int k,
                                     CodeAt&& code_at) const {
      for (int i = 0; i < lesser(shape_k - k, +kSliceK); ++i)
        values[byte_index(half, n, k + i)] = code_at(n, k + i);
    }
  };
};

template <>
struct Groups<Fp8> : FixedGroups<Fp8> {
  MOE_HOST_DEVICE static int inputs(Variant v) { return v.has_column_scales ? 0 : Fp8::kGroupK; }
  MOE_HOST_DEVICE static int columns(Variant v) { return v.has_column_scales ? 1 : Fp8::kGroupN; }

  MOE_HOST_DEVICE static Group<Fp8> fit(Range range, Variant variant, DType) {
    return {row_scale_for(fabsf(range.extreme()), variant.is_ue8m0)};
  }
};

#ifdef __CUDACC__
// The scale of every block, if the columns have the scales.
static __device__ const float kNoBlockScale = 1.f;
#endif

}  // namespace paddle_moe
