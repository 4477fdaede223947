// Select: each token's K best experts, and their weights.
#pragma once

#include <cstring>

#include "kernels/common/activation.h"
#include "kernels/common/dtype.h"
#include "kernels/common/target.h"

namespace paddle_moe {

constexpr int kMaxExperts = 4096;
constexpr int kMaxChoices = 128;

// Exported models store these codes, so only append.
enum class ScoreFunction : uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

struct RouteOptions {
  int top_k;
  ScoreFunction function;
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
  Integers given_ids;  // [T,K], optional: nothing is chosen, and these get their weights

  MOE_HOST_DEVICE int keys() const { return experts + options.num_groups; }  // for each token

  MOE_HOST_DEVICE int given_expert(int64_t token, int choice) const {
    const int64_t id = given_ids[token * options.top_k + choice];
    return id >= 0 && id < experts ? id : -1;
  }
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

MOE_HOST_DEVICE float softplus(float x) { return (x > 0.f ? x : 0.f) + log1pf(expf(-fabsf(x))); }

// One token's scores.
struct Scorer {
  ScoreFunction function;
  float max_logit = 0.f;  // Only softmax uses these two.
  float exp_sum = 1.f;

  MOE_HOST_DEVICE float operator()(float logit) const {
    if (function == ScoreFunction::kSoftmax) return expf(logit - max_logit) / exp_sum;
    return function == ScoreFunction::kSigmoid ? ExactMath::sigmoid(logit) : sqrtf(softplus(logit));
  }
};

// The derivative of a score's logarithm by its own logit, apart from softmax's denominator.
MOE_HOST_DEVICE float log_slope(ScoreFunction function, float score) {
  if (function == ScoreFunction::kSoftmax) return 1.f;
  if (function == ScoreFunction::kSigmoid) return 1.f - score;
  const float square = score * score;
  return square < 1e-7f ? 0.5f : -expm1f(-square) / (2 * square);
}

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
