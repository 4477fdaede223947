#include "kernels/rows/combine.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels/common/activation.h"
#include "kernels/cpu/floats.h"
#include "kernels/cpu/parallel.h"
#include "kernels/rows/pair_grad.h"

namespace paddle_moe {

Status run(const CombineParams& p, const Cpu&) {
  return cpu::parallel_for(p.map.tokens, 32, [&](int64_t begin, int64_t end) {
    std::vector<float> acc(p.width), values(p.width);
    const auto add = [&](float weight, const void* rows, int64_t row_start) {
      cpu::read({rows, p.rows.dtype}, row_start, p.width, values.data());
      for (int i = 0; i < p.width; ++i) acc[i] += weight * values[i];
    };
    for (int64_t token = begin; token < end; ++token) {
      std::fill(acc.begin(), acc.end(), 0.f);
      float kept_weight = 0.f;
      for (int k = 0; k < p.map.choices; ++k) {
        const int row = p.map.row(token, k);
        if (row == kBadRow) std::fill(acc.begin(), acc.end(), NAN);
        if (row < 0) continue;
        float weight = 1.f;
        if (p.weights.data) cpu::read(p.weights, token * p.map.choices + k, 1, &weight);
        add(weight, p.rows.data, int64_t{row} * p.row_stride());
        kept_weight += weight;
      }
      if (p.normalize && kept_weight > 0.f) {
        for (float& sum : acc) sum /= kept_weight;
      }
      if (p.extra)
        add(p.extra_logits ? ExactMath::sigmoid(p.extra_logits[token]) : 1.f, p.extra,
            token * p.width);
      cpu::write(acc.data(), p.width, p.out, token * p.width);
    }
  });
}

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
