#include "kernels/rows/combine.h"

#include <algorithm>
#include <vector>

#include "kernels/common/activation.h"
#include "kernels/cpu/floats.h"
#include "kernels/cpu/parallel.h"

namespace paddle_moe {

Status run(const CombineParams& p, const Cpu&) {
  return cpu::parallel_for(p.map.tokens, 32, [&](int64_t begin, int64_t end) {
    std::vector<float> sums(p.width), values(p.width);
    const auto add = [&](float weight, const void* rows, int64_t row) {
      cpu::read({rows, p.rows.dtype}, row * p.width, p.width, values.data());
      for (int i = 0; i < p.width; ++i) sums[i] += weight * values[i];
    };
    for (int64_t token = begin; token < end; ++token) {
      std::fill(sums.begin(), sums.end(), 0.f);
      float kept_weight = 0.f;
      for (int k = 0; k < p.map.choices; ++k) {
        const int row = p.map.row(token, k);
        if (row == kBadRow) std::fill(sums.begin(), sums.end(), NAN);
        if (row < 0) continue;
        float weight = 1.f;
        if (p.weights.data) cpu::read(p.weights, token * p.map.choices + k, 1, &weight);
        add(weight, p.rows.data, row);
        kept_weight += weight;
      }
      if (p.normalize && kept_weight > 0.f) {
        for (float& sum : sums) sum /= kept_weight;
      }
      if (p.extra)
        add(p.extra_logits ? ExactMath::sigmoid(p.extra_logits[token]) : 1.f, p.extra, token);
      cpu::write(sums.data(), p.width, p.out, token * p.width);
    }
  });
}

}  // namespace paddle_moe
