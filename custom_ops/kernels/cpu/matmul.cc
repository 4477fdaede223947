#include "kernels/cpu/matmul.h"

#include <algorithm>
#include <vector>

namespace paddle_moe::cpu {

void matmul_in_order(const float* a, const float* b, float* c, int64_t m, int64_t n, int64_t k,
                     bool trans_b) {
  constexpr int64_t kColumns = 32;  // Their sums fit in vector registers.
  std::vector<float> panel(k * kColumns);
  for (int64_t first = 0; first < n; first += kColumns) {
    const int64_t columns = std::min(kColumns, n - first);
    for (int64_t i = 0; i < k; ++i) {
      for (int64_t j = 0; j < columns; ++j)
        panel[i * kColumns + j] = trans_b ? b[(first + j) * k + i] : b[i * n + first + j];
    }
    for (int64_t row = 0; row < m; ++row) {
      float sums[kColumns] = {};
      for (int64_t i = 0; i < k; ++i) {
#pragma omp simd
        for (int64_t j = 0; j < kColumns; ++j) sums[j] += a[row * k + i] * panel[i * kColumns + j];
      }
      std::copy_n(sums, columns, c + row * n + first);
    }
  }
}

}  // namespace paddle_moe::cpu
