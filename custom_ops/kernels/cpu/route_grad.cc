#include "kernels/routing/route_grad.h"

#include "kernels/cpu/floats.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/ranking.h"

namespace paddle_moe {

Status run(const RouteGradParams& p, const Cpu&) {
  const RouteOptions& options = p.options;
  return cpu::parallel_for(p.tokens, 64, [&](int64_t begin, int64_t end) {
    std::vector<float> scores(p.experts), out(p.experts);
    for (int64_t token = begin; token < end; ++token) {
      const int32_t* ids = p.expert_ids + token * options.top_k;
      const float* dweights = p.dweights + token * options.top_k;
      cpu::read(p.logits, token * p.experts, p.experts, scores.data());
      std::transform(scores.begin(), scores.end(), scores.begin(),
                     options.sigmoid ? Scorer{true} : cpu::softmax(scores));
      ChoiceSums sums;
      for (int k = 0; k < options.top_k; ++k) {
        if (ids[k] < 0) continue;
        sums.scores += scores[ids[k]], sums.products += scores[ids[k]] * dweights[k];
      }
      for (int e = 0; e < p.experts; ++e) out[e] = sums.of_other(options, scores[e]);
      for (int k = 0; k < options.top_k; ++k) {
        if (ids[k] >= 0) out[ids[k]] = sums.of_chosen(options, scores[ids[k]], dweights[k]);
      }
      for (int e = 0; p.addend && e < p.experts; ++e) out[e] += p.addend[token * p.experts + e];
      cpu::write(out.data(), p.experts, p.out, token * p.experts);
    }
  });
}

}  // namespace paddle_moe
