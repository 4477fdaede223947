#include "kernels/gemm/bias_grad.h"

#include <vector>

#include "kernels/cpu/floats.h"
#include "kernels/cpu/parallel.h"

namespace paddle_moe {

Status run(const BiasGradParams& p, const Cpu&) {
  return cpu::parallel_for(p.segments.experts, 1, [&](int64_t expert, int64_t) {
    std::vector<double> sums(p.width);
    std::vector<float> values(p.width);
    const int64_t start = p.segments.start(expert);
    for (int64_t row = start; row < start + p.segments.count(expert); ++row) {
      cpu::read(p.x, (p.row_tokens ? p.row_tokens[row] : row) * p.width, p.width, values.data());
      const float weight = p.row_weights ? p.row_weights[row] : 1.f;
      for (int i = 0; i < p.width; ++i) sums[i] += weight * values[i];
    }
    values.assign(sums.begin(), sums.end());
    cpu::write(values.data(), p.width, p.out, expert * p.width);
  });
}

}  // namespace paddle_moe
