// The logits' gradient, from that of the weights which select gave them.
#pragma once

#include "kernels/routing/route.h"

namespace paddle_moe {

struct RouteGradParams {
  Floats logits;              // [T,E]
  const int32_t* expert_ids;  // [T,K], distinct or negative; here K may be as large as E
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
  float products = 0.f;  // of each score and its weight's gradient

  // A score times its own gradient.
  MOE_HOST_DEVICE float share(const RouteOptions& options, float score, float dweight) const {
    if (options.renormalize) dweight -= products / (scores + 1e-20f);
    return dweight * final_weight(score, scores, options);
  }

  // What softmax takes from every logit, for each unit of its score. Renormalising cancels it.
  MOE_HOST_DEVICE float spill(const RouteOptions& options) const {
    return options.sigmoid || options.renormalize ? 0.f : options.scale * products;
  }

  MOE_HOST_DEVICE float of_chosen(const RouteOptions& options, float score, float dweight) const {
    const float own = share(options, score, dweight);
    return options.sigmoid ? own * (1.f - score) : own - score * spill(options);
  }

  // Exactly 0 for padding, whatever its logits.
  MOE_HOST_DEVICE float of_other(const RouteOptions& options, float score) const {
    return spill(options) == 0.f ? 0.f : -score * spill(options);
  }
};

}  // namespace paddle_moe
