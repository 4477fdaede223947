#include "kernels/gemm/activation_grad.h"

#include <vector>

#include "kernels/cpu/floats.h"
#include "kernels/cpu/parallel.h"

namespace paddle_moe {

Status run(const ActivationGradParams& p, const Cpu&) {
  return cpu::parallel_for(p.rows, 32, [&](int64_t begin, int64_t end) {
    std::vector<float> z(p.columns()), g(p.shape_n);
    const int64_t up = p.columns() - p.shape_n;
    for (int64_t row = begin; row < end; ++row) {
      cpu::read(p.z, row * p.columns(), p.columns(), z.data());
      cpu::read({p.g, p.z.dtype}, row * p.shape_n, p.shape_n, g.data());
      const float weight = p.row_weights ? p.row_weights[row] : 1.f;
      with_activation(p.activation, [&](auto function) {
        for (int64_t part = 0, i = 0; part < p.dot_parts(); ++part) {
          float dot = 0.f;
          for (; i < lesser<int64_t>((part + 1) * kDotColumns, p.shape_n); ++i) {
            const Slopes at = function.slopes(z[i], z[up + i]);
            dot += g[i] * at.value;
            z[up + i] = weight * g[i] * at.by_up;
            z[i] = weight * g[i] * at.by_x;  // last, because without a gate `up` is 0
            g[i] = weight * at.value;
          }
          if (p.dots) p.dots[part * p.rows + row] = dot;
        }
      });
      cpu::write(z.data(), p.columns(), {p.dz, p.z.dtype}, row * p.columns());
      if (p.y) cpu::write(g.data(), p.shape_n, {p.y, p.z.dtype}, row * p.shape_n);
    }
  });
}

}  // namespace paddle_moe
