// Quantised rows of x or of activations: e4m3, with a scale for each 128 values of a row.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/common/codecs.h"
#include "kernels/common/target.h"
#include "kernels/formats/weights.h"

namespace paddle_moe {

// Zeros pad each row to a multiple of 16 bytes, which TMA needs.
MOE_HOST_DEVICE constexpr int quantized_width(int width) { return ceil_div(width, 16) * 16; }

// A scale for each row and block.
struct RowScales {
  float* data = nullptr;
  uint32_t row_stride = 0, block_stride = 0;

  // [rows,blocks]
  static RowScales by_row(float* data, int width) {
    return {data, uint32_t(ceil_div(width, kScaleBlock)), 1};
  }

  // [blocks,rows], from which one bulk copy brings a tile's scales. That moves whole 16 bytes.
  static RowScales by_block(float* data, int rows) { return {data, 1, uint32_t(padded(rows))}; }
  static int64_t padded(int64_t rows) { return ceil_div(rows, 4) * 4; }

  MOE_HOST_DEVICE bool is_by_block() const { return block_stride > 1; }
  MOE_HOST_DEVICE float& at(uint32_t row, uint32_t block) const {
    return data[uint64_t{row} * row_stride + uint64_t{block} * block_stride];
  }
};

struct QuantizedRows {
  uint8_t* values = nullptr;  // [rows,quantized_width(width)]
  RowScales scales;
  bool is_ue8m0 = false;  // Whoever quantises them rounds the scales up to powers of two.
};

// A value becomes e4m3(value · (1 / scale)). The floor keeps that reciprocal finite.
MOE_HOST_DEVICE float row_scale_for(float greatest_magnitude, bool is_ue8m0) {
  const float scale = fmaxf(greatest_magnitude * (1.f / 448.f), FLT_MIN);
  const uint32_t dropped = is_ue8m0 ? 0x7fffff : 0;
  return codec::bit_cast<float>((codec::bit_cast<uint32_t>(scale) + dropped) & ~dropped);
}

struct QuantizeRowsParams {
  Floats x;  // [rows,width]
  QuantizedRows out;
  int rows;
  int width;

  // Only a GPU takes these. With `positions`, row t goes to each of the rows positions[t,:] that is
  // not negative.
  const int32_t* positions = nullptr;  // [rows,choices]
  int choices = 0;
  bool reads_early = false;  // The launch before is ours, and does not write x.
};

Status run(const QuantizeRowsParams& params, const Cpu& cpu);
Status run(const QuantizeRowsParams& params, const Gpu& gpu);

// Drops the padding of quantised rows.
struct TrimRowsParams {
  const uint8_t* padded;  // [rows,quantized_width(width)]
  uint8_t* values;        // [rows,width]
  int rows, width;

  int64_t count() const { return int64_t{rows} * width; }

  MOE_HOST_DEVICE void operator()(int64_t i) const {
    values[i] = padded[i / width * quantized_width(width) + i % width];
  }
};

Status run(const TrimRowsParams& params, const Cpu& cpu);
Status run(const TrimRowsParams& params, const Gpu& gpu);

}  // namespace paddle_moe
