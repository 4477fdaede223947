// Select: each token's K best experts, and their weights.
#pragma once

#include <cstring>

#include "kernels/common/activation.h"
#include "kernels/common/dtype.h"
#include "kernels/common/target.h"

namespace paddle_moe {

constexpr int kMaxExperts = 4096;
constexpr int kMaxChoices = 128;

struct RouteOptions {
  int top_k;
  bool sigmoid;  // or softmax
  bool renormalize;
  int num_groups;
  int top_groups;
  bool rate_by_two_best;  // or by the best
  float scale;
};

struct RouteParams {
  Floats logits;          // [T,E]
  Floats selection_bias;  // [E], optional
  Mask mask;              // [T]
  float* weights;         // [T,K]
  int32_t* expert_ids;    // [T,K]
  int tokens;
  int experts;
  RouteOptions options;

  MOE_HOST_DEVICE int keys() const { return experts + options.num_groups; }  // for each token
};

Status run(const RouteParams& params, const Cpu& cpu);
Status run(const RouteParams& params, const Gpu& gpu);

// Selection compares unsigned keys, so that NaN has a place in the order: below every number, and
// above what is rejected or already taken.
constexpr uint32_t kUnavailable = 0;
constexpr uint32_t kNanKey = 1;

MOE_HOST_DEVICE uint32_t order_key(float value) {
  if (value != value) return kNanKey;
  value += 0.f;  // −0 ties with +0
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// One token's scores.
struct Scorer {
  bool sigmoid;
  float max_logit = 0.f;  // Only softmax uses these two.
  float exp_sum = 1.f;

  MOE_HOST_DEVICE float operator()(float logit) const {
    return sigmoid ? ExactMath::sigmoid(logit) : expf(logit - max_logit) / exp_sum;
  }
};

// The key of a group of `size` experts; biased_score(i) gives that of its i-th.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class F>
MOE_HOST_DEVICE uint32_t group_key(int size, bool two_best, F&& biased_score) {
  float best = -INFINITY, second = -INFINITY;
  for (int i = 0; i < size; ++i) {
    const float score = biased_score(i);
    if (score > second) second = lesser(score, best);
    if (score > best) best = score;
  }
  return order_key(two_best && size > 1 ? best + second : best);
}

MOE_HOST_DEVICE float final_weight(float score, float chosen_sum, const RouteOptions& options) {
  return (options.renormalize ? score / (chosen_sum + 1e-20f) : score) * options.scale;
}

}  // namespace paddle_moe
