// The logits' gradient, from that of the weights that route.h chose.
#pragma once

#include "kernels/routing/route.h"

namespace paddle_moe {

struct RouteGradParams {
  Floats logits;              // [T,E]
  const int32_t* expert_ids;  // [T,K], or negative; K may pass kMaxChoices if none repeats
  const float* dweights;      // [T,K]
  const float* addend;        // [T,E], optional: the logits' gradient from their other uses
  MutableFloats out;          // [T,E]
  int tokens;
  int experts;
  RouteOptions options;
};

Status run(const RouteGradParams& params, const Cpu& cpu);
Status run(const RouteGradParams& params, const Gpu& gpu);

// One token's gradient, from sums over its choices.
struct ChoiceSums {
  float scores = 0.f;
  float weighted_grads = 0.f;  // Σ score · dweight

  // A chosen score times the gradient of that score.
  MOE_HOST_DEVICE float score_times_grad(const RouteOptions& options, float score,
                                         float dweight) const {
    if (options.renormalize) dweight -= weighted_grads / (scores + 1e-20f);
    return dweight * final_weight(score, scores, options);
  }

  // Softmax subtracts this, times the logit's own score, from every logit's gradient. Renormalising
  // cancels that term.
  MOE_HOST_DEVICE float softmax_term(const RouteOptions& options) const {
    const bool has_term = options.function == ScoreFunction::kSoftmax && !options.renormalize;
    return has_term ? options.scale * weighted_grads : 0.f;
  }

  // For the expert of choice k. Given ids may name it again, and each such choice adds its share.
  MOE_HOST_DEVICE float of_chosen(const RouteOptions& options, float score, const int32_t* ids,
                                  const float* dweights, int k) const {
    const bool may_repeat = options.top_k <= kMaxChoices;
    float own = 0.f;
    for (int j = may_repeat ? 0 : k; j < (may_repeat ? options.top_k : k + 1); ++j) {
      if (ids[j] == ids[k]) own += score_times_grad(options, score, dweights[j]);
    }
    return own * log_slope(options.function, score) + of_other(options, score);
  }

  // For an expert that was not chosen. Padding gets exactly 0, even if its logits are not finite.
  MOE_HOST_DEVICE float of_other(const RouteOptions& options, float score) const {
    return softmax_term(options) == 0.f ? 0.f : -score * softmax_term(options);
  }
};

}  // namespace paddle_moe
