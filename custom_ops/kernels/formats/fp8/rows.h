// Activations in e4m3, with a scale for each 128 values of a row.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/common/target.h"
#include "kernels/formats/formats.h"

namespace paddle_moe {

struct Fp8Rows {
  uint8_t* values = nullptr;  // [rows,fp8_width(width)]
  float* scales = nullptr;    // [rows,⌈width/128⌉]
};

// A value becomes e4m3(value · (1 / scale)). The floor keeps that reciprocal finite.
MOE_HOST_DEVICE float fp8_scale(float greatest_magnitude) {
  return fmaxf(greatest_magnitude * (1.f / 448.f), FLT_MIN);
}

struct QuantizeRowsParams {
  Floats x;  // [rows,width]
  Fp8Rows out;
  int rows;
  int width;
};

Status run(const QuantizeRowsParams& params, const Cpu& cpu);
Status run(const QuantizeRowsParams& params, const Gpu& gpu);

}  // namespace paddle_moe
