// Quantised weights as float32, for the CPU's GEMM.
#pragma once

#include "kernels/gemm/gemm.h"

namespace paddle_moe::cpu {

// Writes [size,depth]: the weights of `size` features of one half, from `first`, times their
// scales.
void dequantize(const GemmParams& p, int expert, int half, int first, int size, float* target);

}  // namespace paddle_moe::cpu
