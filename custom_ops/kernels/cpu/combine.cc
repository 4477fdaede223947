#include "kernels/rows/combine.h"

#include <algorithm>
#include <vector>

#include "kernels/common/activation.h"
#include "kernels/cpu/floats.h"
#include "kernels/cpu/parallel.h"

namespace paddle_moe {

Status run(const CombineParams& p, const Cpu&) {
  return cpu::parallel_for(p.tokens, 32, [&](int64_t begin, int64_t end) {
    std::vector<float> sums(p.width), values(p.width);
    const auto add = [&](float weight, const void* rows, int64_t row) {
      cpu::read({rows, p.out.dtype}, row * p.width, p.width, values.data());
      for (int i = 0; i < p.width; ++i) sums[i] += weight * values[i];
    };
    for (int64_t token = begin; token < end; ++token) {
      std::fill(sums.begin(), sums.end(), 0.f);
      for (int64_t pair = token * p.choices; pair < (token + 1) * p.choices; ++pair) {
        const int64_t row = p.token_rows ? p.token_rows[pair] : pair;
        float weight = 1.f;
        if (p.weights.data) cpu::read(p.weights, pair, 1, &weight);
        if (row >= 0) add(weight, p.rows, row);
      }
      if (p.extra) add(p.extra_logits ? Sigmoid{}(p.extra_logits[token]) : 1.f, p.extra, token);
      cpu::write(sums.data(), p.width, p.out, token * p.width);
    }
  });
}

}  // namespace paddle_moe
