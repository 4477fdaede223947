// Quantised rows of x or of activations: e4m3, with a scale for each 128 values of a row.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/common/target.h"
#include "kernels/formats/weights.h"

namespace paddle_moe {

// Zeros pad each row to a multiple of 16 bytes, which TMA needs.
MOE_HOST_DEVICE constexpr int quantized_width(int width) { return ceil_div(width, 16) * 16; }

struct QuantizedRows {
  uint8_t* values = nullptr;  // [rows,quantized_width(width)]
  float* scales = nullptr;    // [rows,⌈width/128⌉]
};

// A value becomes e4m3(value · (1 / scale)). The floor keeps that reciprocal finite.
MOE_HOST_DEVICE float row_scale_for(float greatest_magnitude) {
  return fmaxf(greatest_magnitude * (1.f / 448.f), FLT_MIN);
}

struct QuantizeRowsParams {
  Floats x;  // [rows,width]
  QuantizedRows out;
  int rows;
  int width;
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
