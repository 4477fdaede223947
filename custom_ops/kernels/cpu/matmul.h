// A matrix product for batch-invariant calls. A BLAS picks its order of sums by the number of rows.
#pragma once

#include <cstdint>

namespace paddle_moe::cpu {

// Like Cpu::matmul. Each result is summed in the order of k.
void matmul_in_order(const float* a, const float* b, float* c, int64_t m, int64_t n, int64_t k,
                     bool trans_b);

}  // namespace paddle_moe::cpu
