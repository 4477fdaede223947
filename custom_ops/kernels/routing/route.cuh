// A warp routes a token. Lane l owns experts l, l + 32, … and keeps their keys in shared memory.
#pragma once

#include "kernels/common/dtype.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/routing/route.h"

namespace paddle_moe {

// A warp finds the softmax of one token, whose e-th logit is logit(e).
template <class Logit>
__device__ Scorer warp_softmax(int experts, Logit&& logit) {
  float most = -INFINITY, sum = 0.f;
  for (int e = threadIdx.x % 32; e < experts; e += 32) most = fmaxf(most, logit(e));
  most = warp_reduce(most, [](float a, float b) { return fmaxf(a, b); });
  for (int e = threadIdx.x % 32; e < experts; e += 32) sum += expf(logit(e) - most);
  return {ScoreFunction::kSoftmax, most, warp_sum(sum)};
}

template <class Logit>
__device__ Scorer warp_scorer(ScoreFunction function, int experts, Logit&& logit) {
  return function == ScoreFunction::kSoftmax ? warp_softmax(experts, logit) : Scorer{function};
}

// Returns the index of the greatest key, the lowest on ties, and marks it unavailable.
__device__ inline int take_best(uint32_t* keys, int count, int lane) {
  uint32_t best = kUnavailable, index = 0;
  for (int i = lane; i < count; i += 32) {
    if (keys[i] > best) best = keys[i], index = i;
  }
  const uint32_t winner = ~warp_max(best == warp_max(best) ? ~index : 0);
  if (winner % 32 == lane) keys[winner] = kUnavailable;
  return winner;
}

// Lane l writes ids[l], ids[l + 32], …
template <class Logit>
__device__ void choose(const RouteParams& p, const Logit& logit, const Scorer& score,
                       uint32_t* keys, int32_t* ids) {
  const RouteOptions& options = p.options;
  const int lane = threadIdx.x % 32;
  uint32_t* group_keys = keys + p.experts;
  const auto biased_score = [&](int e) {
    return score(logit(e)) + (p.selection_bias.data ? load(p.selection_bias, e) : 0.f);
  };
  // Without a bias the logits give the same order, and do not tie where scores saturate.
  for (int e = lane; e < p.experts; e += 32) {
    keys[e] = order_key(p.selection_bias.data ? biased_score(e) : logit(e));
  }

  if (options.top_groups < options.num_groups) {
    const int size = p.experts / options.num_groups;
    for (int g = lane; g < options.num_groups; g += 32) {
      group_keys[g] = group_key(size, options.rate_by_two_best,
                                [&](int i) { return biased_score(g * size + i); });
    }
    for (int i = 0; i < options.top_groups; ++i) take_best(group_keys, options.num_groups, lane);
    __syncwarp();
    for (int e = lane; e < p.experts; e += 32) {
      const bool group_was_taken = group_keys[e / size] == kUnavailable;
      if (!group_was_taken) keys[e] = kUnavailable;
    }
  }

  for (int k = 0; k < options.top_k; ++k) {
    const int expert = take_best(keys, p.experts, lane);
    if (k % 32 == lane) ids[k] = expert;
  }
}

// `keys` has room for p.keys().
__device__ inline void route_token(const RouteParams& p, int64_t token, uint32_t* keys) {
  const RouteOptions& options = p.options;
  const int lane = threadIdx.x % 32;
  float* weights = p.weights + token * options.top_k;
  int32_t* ids = p.expert_ids + token * options.top_k;
  if (p.mask.is_padding(token)) {
    for (int k = lane; k < options.top_k; k += 32) weights[k] = 0.f, ids[k] = -1;
    return;
  }

  const auto logit = [&](int e) { return load(p.logits, token * p.experts + e); };
  const Scorer score = warp_scorer(options.function, p.experts, logit);
  if (p.given_ids.data) {
    for (int k = lane; k < options.top_k; k += 32) ids[k] = p.given_expert(token, k);
  } else {
    choose(p, logit, score, keys, ids);
  }
  const auto chosen_score = [&](int k) { return ids[k] < 0 ? 0.f : score(logit(ids[k])); };
  float chosen_sum = 0.f;
  for (int k = lane; k < options.top_k; k += 32) chosen_sum += chosen_score(k);
  chosen_sum = warp_sum(chosen_sum);
  for (int k = lane; k < options.top_k; k += 32)
    weights[k] = final_weight(chosen_score(k), chosen_sum, options);
}

}  // namespace paddle_moe
