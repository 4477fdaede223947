#include "kernels/routing/route.h"

#include <algorithm>
#include <vector>

#include "kernels/cpu/floats.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/ranking.h"
#include "kernels/routing/route_grad.h"

namespace paddle_moe {
namespace {

Scorer scorer(ScoreFunction function, const std::vector<float>& logits) {
  return function == ScoreFunction::kSoftmax ? cpu::softmax(logits) : Scorer{function};
}

void choose(const RouteParams& p, const std::vector<float>& logits, const Scorer& score,
            const std::vector<float>& bias, int32_t* ids) {
  const RouteOptions& options = p.options;
  const auto biased_score = [&](int e) { return score(logits[e]) + bias[e]; };
  std::vector<uint32_t> keys(p.experts);
  for (int e = 0; e < p.experts; ++e) {
    keys[e] = order_key(p.selection_bias.data ? biased_score(e) : logits[e]);
  }

  if (options.top_groups < options.num_groups) {
    const int size = p.experts / options.num_groups;
    std::vector<uint32_t> group_keys(options.num_groups);
    for (int g = 0; g < options.num_groups; ++g) {
      group_keys[g] = group_key(size, options.rate_by_two_best,
                                [&](int i) { return biased_score(g * size + i); });
    }
    const std::vector<int> groups = cpu::best_first(group_keys, options.top_groups);
    for (int i = options.top_groups; i < options.num_groups; ++i) {
      std::fill_n(keys.begin() + groups[i] * size, size, kUnavailable);
    }
  }

  std::copy_n(cpu::best_first(keys, options.top_k).begin(), options.top_k, ids);
}

void route_token(const RouteParams& p, const std::vector<float>& bias, int64_t token) {
  const RouteOptions& options = p.options;
  float* weights = p.weights + token * options.top_k;
  int32_t* ids = p.expert_ids + token * options.top_k;
  if (p.mask.is_padding(token)) {
    std::fill_n(weights, options.top_k, 0.f);
    std::fill_n(ids, options.top_k, -1);
    return;
  }

  std::vector<float> logits(p.experts);
  cpu::read(p.logits, token * p.experts, p.experts, logits.data());
  const Scorer score = scorer(options.function, logits);
  if (p.given_ids.data) {
    for (int k = 0; k < options.top_k; ++k) ids[k] = p.given_expert(token, k);
  } else {
    choose(p, logits, score, bias, ids);
  }
  float chosen_sum = 0.f;
  for (int k = 0; k < options.top_k; ++k)
    chosen_sum += weights[k] = ids[k] < 0 ? 0.f : score(logits[ids[k]]);
  for (int k = 0; k < options.top_k; ++k)
    weights[k] = final_weight(weights[k], chosen_sum, options);
}

}  // namespace

Status run(const RouteParams& p, const Cpu&) {
  std::vector<float> bias(p.experts);
  if (p.selection_bias.data) cpu::read(p.selection_bias, 0, p.experts, bias.data());
  return cpu::parallel_for(p.tokens, 64, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) route_token(p, bias, token);
  });
}

Status run(const RouteGradParams& p, const Cpu&) {
  const RouteOptions& options = p.options;
  return cpu::parallel_for(p.tokens, 64, [&](int64_t begin, int64_t end) {
    std::vector<float> scores(p.experts), out(p.experts);
    for (int64_t token = begin; token < end; ++token) {
      const int32_t* ids = p.expert_ids + token * options.top_k;
      const float* dweights = p.dweights + token * options.top_k;
      cpu::read(p.logits, token * p.experts, p.experts, scores.data());
      std::transform(scores.begin(), scores.end(), scores.begin(),
                     scorer(options.function, scores));
      ChoiceSums sums;
      for (int k = 0; k < options.top_k; ++k) {
        if (ids[k] < 0) continue;
        sums.scores += scores[ids[k]], sums.weighted_grads += scores[ids[k]] * dweights[k];
      }
      for (int e = 0; e < p.experts; ++e) out[e] = sums.of_other(options, scores[e]);
      for (int k = 0; k < options.top_k; ++k) {
        if (ids[k] >= 0) out[ids[k]] = sums.of_chosen(options, scores[ids[k]], ids, dweights, k);
      }
      for (int e = 0; p.addend && e < p.experts; ++e) out[e] += p.addend[token * p.experts + e];
      cpu::write(out.data(), p.experts, p.out, token * p.experts);
    }
  });
}

}  // namespace paddle_moe
