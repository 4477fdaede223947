// FP8: e4m3 codes, with a float32 scale for each block of 128 inputs by 128 columns.
#pragma once

#include "kernels/common/codecs.h"
#include "kernels/formats/quantized_rows.h"

namespace paddle_moe {

struct Fp8 {
  static constexpr int kBits = 8, kGroupK = kScaleBlock, kGroupN = kScaleBlock;
  static constexpr bool kQuantizesInput = true;

  using Scale = float;
  static constexpr Scale kNanScale = NAN;
  MOE_HOST_DEVICE static float factor(Scale scale) { return scale; }
  MOE_HOST_DEVICE static Scale scale_for(float extreme) { return row_scale_for(fabsf(extreme)); }

  MOE_HOST_DEVICE static uint8_t encode(float weight, Scale scale) {
    return codec::E4m3::narrow(weight * (1.f / scale));
  }
  MOE_HOST_DEVICE static float decode(uint8_t code) { return codec::E4m3::widen(code); }

  // Values are [half,n,K] and scales [half,n/128,K/128]. K includes any padding.
  struct Order : MatrixShape {
    static constexpr bool kIsRowMajor = true;

    // The order that a conversion makes. Zeros pad K, as they pad quantised rows.
    MOE_HOST_DEVICE static Order of(MatrixShape shape) {
      return {{quantized_width(shape.shape_k), shape.shape_n, shape.halves}};
    }

    MOE_HOST_DEVICE int padded_k() const { return shape_k; }
    MOE_HOST_DEVICE int padded_n() const { return shape_n; }
    MOE_HOST_DEVICE int blocks() const { return ceil_div(shape_k, kGroupK); }
    MOE_HOST_DEVICE Axes value_axes() const { return {halves, shape_n, shape_k}; }
    MOE_HOST_DEVICE Axes scale_axes() const {
      return {halves, ceil_div(shape_n, kGroupN), blocks()};
    }

    MOE_HOST_DEVICE int64_t byte_index(int half, int n, int k) const {
      return (int64_t{half} * shape_n + n) * shape_k + k;
    }

    MOE_HOST_DEVICE int64_t scale_index(int half, int n, int k) const {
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

}  // namespace paddle_moe
