// A bias's gradient: out[e] = Σ row_weights[row] · x[token of row], over the expert's rows.
#pragma once

#include "kernels/gemm/gemm.h"

namespace paddle_moe {

struct BiasGradParams {
  Floats x;                             // [any,width]
  const int32_t* row_tokens = nullptr;  // [rows]; if absent, row r reads x[r]
  const float* row_weights = nullptr;   // [rows]; if absent, 1
  Segments segments;
  MutableFloats out;  // [E,width]
  int width = 0;
};

Status run(const BiasGradParams& params, const Cpu& cpu);
Status run(const BiasGradParams& params, const Gpu& gpu);

}  // namespace paddle_moe
