// The stored form of quantised weights, which depends on no card and never changes.
#pragma once

#include "kernels/common/codecs.h"
#include "kernels/formats/formats.h"

namespace paddle_moe {

// The weights of one output that lie in one block of inputs.
struct WeightBlock {
  int64_t expert;
  int half, n, block;

  MOE_HOST_DEVICE int first() const { return block * kScaleBlock; }
};

// FP8    values [E,out,in]      scales [E,halves·⌈features/128⌉,⌈in/128⌉]
// int8   values [E,out,in]      scales [E,out,1]
// int4   values [E,out,⌈in/2⌉]  scales [E,out,⌈in/128⌉]; the even input is in the low four bits
//
// A weight is its code, in e4m3 or two's complement, times its scale.
struct StoredForm {
  Format format;
  int experts;
  int shape_k;  // in
  int shape_n;
  int halves;

  MOE_HOST_DEVICE KernelOrder kernel_order() const {
    return {format, format == Format::kFp8 ? fp8_width(shape_k) : shape_k, shape_n, halves};
  }

  MOE_HOST_DEVICE int outputs() const { return halves * shape_n; }
  MOE_HOST_DEVICE int blocks() const { return ceil_div(shape_k, kScaleBlock); }
  MOE_HOST_DEVICE int row_bytes() const { return ceil_div(shape_k, codes_per_byte()); }
  MOE_HOST_DEVICE int codes_per_byte() const { return format == Format::kInt4 ? 2 : 1; }
  MOE_HOST_DEVICE int scale_n() const { return format == Format::kFp8 ? kScaleBlock : 1; }
  MOE_HOST_DEVICE int scale_rows() const { return halves * ceil_div(shape_n, scale_n()); }
  MOE_HOST_DEVICE int scale_columns() const { return format == Format::kInt8 ? 1 : blocks(); }

  // Strands are numbered [expert,block,half,feature], with `width` features in a half.
  MOE_HOST_DEVICE int64_t block_count(int width) const {
    return int64_t{experts} * blocks() * halves * width;
  }

  MOE_HOST_DEVICE WeightBlock block_at(int64_t number, int width) const {
    const int64_t row = number / width, slab = row / halves;
    return {slab / blocks(), int(row % halves), int(number % width), int(slab % blocks())};
  }

  MOE_HOST_DEVICE int length(const WeightBlock& s) const {
    return lesser(shape_k - s.first(), +kScaleBlock);
  }

  // Whether this is the first of the strands that share a scale.
  MOE_HOST_DEVICE bool owns_scale(const WeightBlock& s) const {
    return s.n % scale_n() == 0 && s.block < scale_columns();
  }

  MOE_HOST_DEVICE int64_t scale_index(const WeightBlock& s) const {
    const int row = s.half * (scale_rows() / halves) + s.n / scale_n();
    return (s.expert * scale_rows() + row) * scale_columns() + s.block % scale_columns();
  }

  // Of the strand's first weight: in the values, and in the unquantised [E,in,out].
  MOE_HOST_DEVICE int64_t byte_index(const WeightBlock& s) const {
    return (s.expert * outputs() + s.half * shape_n + s.n) * row_bytes() +
           s.first() / codes_per_byte();
  }

  MOE_HOST_DEVICE int64_t float_index(const WeightBlock& s) const {
    return (s.expert * shape_k + s.first()) * outputs() + s.half * shape_n + s.n;
  }

  MOE_HOST_DEVICE uint8_t code(const uint8_t* bytes, int i) const {
    return format == Format::kInt4 ? bytes[i / 2] >> i % 2 * 4 & 15 : bytes[i];
  }

  // Writes code_of(i) for each of a strand's weights.
  template <class CodeOf>
  MOE_HOST_DEVICE void write(uint8_t* values, const WeightBlock& s, CodeOf&& code_of) const {
    uint8_t* bytes = values + byte_index(s);
    for (int i = 0, size = length(s); i < size; i += codes_per_byte()) {
      const int odd = format == Format::kInt4 && i + 1 < size ? code_of(i + 1) : 0;
      *bytes++ = code_of(i) | odd << 4;
    }
  }
};

// The code at a bit of the kernel order.
MOE_HOST_DEVICE uint8_t code_at(Format format, const uint8_t* values, int64_t bit) {
  return format == Format::kInt4 ? values[bit >> 3] >> (bit & 4) & 15 : values[bit >> 3];
}

MOE_HOST_DEVICE float decode(Format format, uint8_t code) {
  if (format == Format::kFp8) return codec::E4m3::widen(code);
  return format == Format::kInt4 ? (code ^ 8) - 8 : static_cast<int8_t>(code);
}

}  // namespace paddle_moe
