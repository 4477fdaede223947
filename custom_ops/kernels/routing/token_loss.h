// The losses' maths, once, for every back end.
//
// Both balance losses are linear in a token's probabilities p, at prices that depend only on how
// often each expert was chosen. So a token adds Σₑ p[e] · price(e) + price.z · logsumexp².
#pragma once

#include <cmath>

#include "kernels/routing/loss.h"
#include "kernels/routing/route.h"

namespace paddle_moe {

// p is the softmax of this. For sigmoid that is each score over the scores' sum, even where all
// of them underflow.
MOE_HOST_DEVICE float log_score(float logit, bool sigmoid) {
  return sigmoid ? lesser(logit, 0.f) - log1pf(expf(-fabsf(logit))) : logit;
}

MOE_HOST_DEVICE float log_score_slope(float logit, bool sigmoid) {
  return sigmoid ? ExactMath::sigmoid(-logit) : 1.f;
}

// The prices of a token that is not padding, so that no tally that they divide by is zero.
struct Prices {
  Tally batch, sequence;
  float per_batch_pair, per_sequence_pair, z;

  MOE_HOST_DEVICE Prices(const LossInputs& in, int64_t token)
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
  const bool sigmoid;
  const Prices price;
  Scorer of_logits, of_log_scores;
  float mean_price, log_sum_exp;

  MOE_HOST_DEVICE TokenLoss(const LossInputs& in, int64_t token, const Logit& logit)
      : logit(logit), sigmoid(in.options.sigmoid), price(in, token) {
    of_logits = of_log_scores = Reduce::softmax(in.experts, logit);
    if (sigmoid) {
      of_log_scores = Reduce::softmax(in.experts, [&](int e) { return log_score(logit(e), true); });
    }
    mean_price = Reduce::sum(in.experts, [&](int e) { return probability(e) * price(e); });
    log_sum_exp = of_logits.max_logit + logf(of_logits.exp_sum);
  }

  MOE_HOST_DEVICE float probability(int expert) const {
    return of_log_scores(log_score(logit(expert), sigmoid));
  }

  // A z-loss of weight 0 stays out of these two, since an infinite logit would make it NaN.
  MOE_HOST_DEVICE float value() const {
    return mean_price + (price.z != 0 ? price.z * log_sum_exp * log_sum_exp : 0.f);
  }

  MOE_HOST_DEVICE float gradient(int expert) const {
    const float slope = probability(expert) * log_score_slope(logit(expert), sigmoid);
    return slope * (price(expert) - mean_price) +
           (price.z != 0 ? 2 * price.z * log_sum_exp * of_logits(logit(expert)) : 0.f);
  }
};

}  // namespace paddle_moe
