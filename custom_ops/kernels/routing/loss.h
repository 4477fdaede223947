// The router's auxiliary losses, as one weighted sum, and its gradient.
#pragma once

#include <cmath>

#include "kernels/routing/route.h"

namespace paddle_moe {

struct LossOptions {
  ScoreFunction function;
  float balance;
  float sequence;
  float z;
};

// How many tokens, and how many pairs of each expert, a sequence or the whole batch has.
struct Tally {
  int32_t* cells;

  MOE_HOST_DEVICE int32_t& tokens() const { return cells[0]; }
  MOE_HOST_DEVICE int32_t& pairs(int expert) const { return cells[1 + expert]; }
};

// What the loss and its gradient both read.
struct LossInputs {
  Floats logits;  // [T,E]
  int sequences;
  int length;  // of each sequence
  int experts;
  LossOptions options;
  int32_t* summary;  // [summary_cells()] the tallies, then each token's padding flag

  MOE_HOST_DEVICE int tokens() const { return sequences * length; }
  MOE_HOST_DEVICE int64_t tally_cells() const { return 2 + (sequences + 1ll) * (experts + 1); }
  MOE_HOST_DEVICE int64_t summary_cells() const { return tally_cells() + tokens(); }

  MOE_HOST_DEVICE int32_t& nonempty_sequences() const { return summary[0]; }
  MOE_HOST_DEVICE int32_t& top_k() const { return summary[1]; }
  MOE_HOST_DEVICE Tally batch_tally() const { return {summary + 2}; }
  MOE_HOST_DEVICE Tally sequence_tally(int sequence) const {
    return {summary + 2 + (sequence + 1ll) * (experts + 1)};
  }
  MOE_HOST_DEVICE int32_t& is_padding(int64_t token) const {
    return summary[tally_cells() + token];
  }
};

// Fills the summary.
struct TallyParams {
  LossInputs in;
  Mask mask;            // [T]
  Integers expert_ids;  // [T,K], optional
  int top_k;            // 0 without expert_ids

  // The router gives padding no expert, so its ids serve as a mask too.
  MOE_HOST_DEVICE bool finds_padding(int64_t token) const {
    if (mask.is_padding(token)) return true;
    for (int k = 0; k < top_k; ++k) {
      const int64_t id = expert_ids[token * top_k + k];
      if (id >= 0 && id < in.experts) return false;
    }
    return top_k > 0;
  }
};

struct LossParams {
  LossInputs in;
  float* terms;  // scratch, [T]
  float* loss;   // one value
};

struct LossGradientParams {
  LossInputs in;
  const float* d_loss;     // one value
  MutableFloats d_logits;  // [T,E]
};

Status run(const TallyParams& params, const Cpu& cpu);
Status run(const TallyParams& params, const Gpu& gpu);
Status run(const LossParams& params, const Cpu& cpu);
Status run(const LossParams& params, const Gpu& gpu);
Status run(const LossGradientParams& params, const Cpu& cpu);
Status run(const LossGradientParams& params, const Gpu& gpu);

// The rest is the losses' maths, which all back ends share.
//
// Both balance losses are linear in a token's probabilities p, with coefficients that depend only
// on how often each expert was chosen. So a token adds Σₑ p[e] · coefficient(e) + z · logsumexp².

// p is the softmax of this. That is each score over the scores' sum, even where all underflow.
MOE_HOST_DEVICE float log_score(ScoreFunction function, float logit) {
  if (function == ScoreFunction::kSoftmax) return logit;
  if (function == ScoreFunction::kSigmoid) return -softplus(-logit);
  return 0.5f * (logit < -20.f ? logit : logf(softplus(logit)));
}

// From the logit, a sigmoid's slope keeps its digits where the score rounds to 1.
MOE_HOST_DEVICE float log_score_slope(ScoreFunction function, float logit) {
  if (function == ScoreFunction::kSigmoid) return ExactMath::sigmoid(-logit);
  return log_slope(function, Scorer{function}(logit));
}

// The token must not be padding. Then none of the tallies that this divides by is zero.
struct LossCoefficients {
  Tally batch, sequence;
  float per_batch_pair, per_sequence_pair, z;

  MOE_HOST_DEVICE LossCoefficients(const LossInputs& in, int64_t token)
      : batch(in.batch_tally()), sequence(in.sequence_tally(token / in.length)) {
    const float tokens = batch.tokens(), length = sequence.tokens();
    const float choices = in.top_k() > 0 ? in.top_k() : 1;
    per_batch_pair = in.options.balance * in.experts / (tokens * tokens);
    per_sequence_pair =
        in.options.sequence * in.experts / (choices * length * length * in.nonempty_sequences());
    z = in.options.z / tokens;
  }

  MOE_HOST_DEVICE float operator()(int expert) const {
    return per_batch_pair * batch.pairs(expert) + per_sequence_pair * sequence.pairs(expert);
  }
};

// One token's share of the loss. `Reduce` has softmax(size, f) and sum(size, f), both over f(0) to
// f(size − 1).
template <class Reduce, class Logit>
struct TokenLoss {
  const Logit& logit;
  const ScoreFunction function;
  const LossCoefficients coefficient;
  Scorer of_logits, of_log_scores;
  float mean_coefficient, log_sum_exp;

  MOE_HOST_DEVICE TokenLoss(const LossInputs& in, int64_t token, const Logit& logit)
      : logit(logit), function(in.options.function), coefficient(in, token) {
    of_logits = of_log_scores = Reduce::softmax(in.experts, logit);
    if (function != ScoreFunction::kSoftmax) {
      of_log_scores =
          Reduce::softmax(in.experts, [&](int e) { return log_score(function, logit(e)); });
    }
    mean_coefficient =
        Reduce::sum(in.experts, [&](int e) { return probability(e) * coefficient(e); });
    log_sum_exp = of_logits.max_logit + logf(of_logits.exp_sum);
  }

  MOE_HOST_DEVICE float probability(int expert) const {
    return of_log_scores(log_score(function, logit(expert)));
  }

  // These two skip a z-loss of weight 0, because an infinite logit would make it NaN.
  MOE_HOST_DEVICE float value() const {
    return mean_coefficient +
           (coefficient.z != 0 ? coefficient.z * log_sum_exp * log_sum_exp : 0.f);
  }

  MOE_HOST_DEVICE float gradient(int expert) const {
    const float slope = probability(expert) * log_score_slope(function, logit(expert));
    return slope * (coefficient(expert) - mean_coefficient) +
           (coefficient.z != 0 ? 2 * coefficient.z * log_sum_exp * of_logits(logit(expert)) : 0.f);
  }
};

}  // namespace paddle_moe
