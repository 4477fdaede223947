#include "kernels/rows/pair_grad.h"

#include <numeric>
#include <vector>

#include "kernels/cpu/floats.h"
#include "kernels/cpu/parallel.h"

namespace paddle_moe {

Status run(const PairGradParams& p, const Cpu&) {
  return cpu::parallel_for(p.pairs, 256, [&](int64_t begin, int64_t end) {
    std::vector<float> dy(p.width), bias(p.width);
    for (int64_t pair = begin; pair < end; ++pair) {
      const int row = p.row(pair);
      float sum = 0.f;
      for (int64_t part = 0; row >= 0 && part < p.parts; ++part) sum += p.dots[part * p.rows + row];
      if (row >= 0 && p.b_out.data) {
        cpu::read(p.dy, pair / p.top_k * p.width, p.width, dy.data());
        cpu::read(p.b_out, p.expert_ids[pair] * p.width, p.width, bias.data());
        sum += std::inner_product(dy.begin(), dy.end(), bias.begin(), 0.0);
      }
      cpu::write(&sum, 1, p.out, pair);
    }
  });
}

}  // namespace paddle_moe
