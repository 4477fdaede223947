// The gradient through the activation, for rows y = weight · activation(z) whose gradient is g.
#pragma once

#include "kernels/common/activation.h"
#include "kernels/common/dtype.h"
#include "kernels/common/target.h"

namespace paddle_moe {

// ⟨g, activation(z)⟩ comes in parts of this many columns, which is a tuned tile's width.
constexpr int kDotColumns = 256;

// N is `shape_n`, or twice that if the activation is gated. All matrices have z's dtype.
struct ActivationGradParams {
  Floats z;                            // [rows,N]
  const void* g = nullptr;             // [rows,shape_n]
  const float* row_weights = nullptr;  // [rows]; if absent, 1
  Activation activation;
  void* dz = nullptr;     // like z, which it may be
  void* y = nullptr;      // like g, which it may be; optional
  float* dots = nullptr;  // [dot_parts(),rows], optional: they sum to the weights' gradient
  int rows = 0;
  int shape_n = 0;

  MOE_HOST_DEVICE int dot_parts() const { return ceil_div(shape_n, kDotColumns); }
  MOE_HOST_DEVICE int64_t columns() const { return int64_t{shape_n} << is_gated(activation); }
};

Status run(const ActivationGradParams& params, const Cpu& cpu);
Status run(const ActivationGradParams& params, const Gpu& gpu);

}  // namespace paddle_moe
