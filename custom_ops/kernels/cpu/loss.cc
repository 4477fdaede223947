#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels/cpu/floats.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/ranking.h"
#include "kernels/routing/loss.h"

namespace paddle_moe {
namespace {

constexpr int kTokensPerTask = 256;

struct SerialReduce {
  template <class F>
  static Scorer softmax(int size, const F& f) {
    std::vector<float> values(size);
    for (int i = 0; i < size; ++i) values[i] = f(i);
    return cpu::softmax(values);
  }

  template <class F>
  static float sum(int size, const F& f) {
    double total = 0;
    for (int i = 0; i < size; ++i) total += f(i);
    return total;
  }
};

struct LogitRow {
  std::vector<float> logits;

  LogitRow(const LossInputs& in, int64_t token) : logits(in.experts) {
    cpu::read(in.logits, token * in.experts, in.experts, logits.data());
  }

  float operator()(int expert) const { return logits[expert]; }
};

using SerialTokenLoss = TokenLoss<SerialReduce, LogitRow>;

}  // namespace

Status run(const TallyParams& p, const Cpu&) {
  const LossInputs& in = p.in;
  std::fill_n(in.summary, in.tally_cells(), 0);
  in.top_k() = p.top_k;
  for (int64_t token = 0; token < in.tokens(); ++token) {
    in.is_padding(token) = p.finds_padding(token);
    if (in.is_padding(token)) continue;
    const Tally batch = in.batch_tally(), own = in.sequence_tally(token / in.length);
    ++batch.tokens();
    if (own.tokens()++ == 0) ++in.nonempty_sequences();
    for (int k = 0; k < p.top_k; ++k) {
      const int64_t id = p.expert_ids[token * p.top_k + k];
      if (id >= 0 && id < in.experts) ++batch.pairs(id), ++own.pairs(id);
    }
  }
  return {};
}

Status run(const LossParams& p, const Cpu&) {
  const auto find_terms = [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) {
      p.terms[t] = p.in.is_padding(t) ? 0.f : SerialTokenLoss(p.in, t, LogitRow(p.in, t)).value();
    }
  };
  const Status status = cpu::parallel_for(p.in.tokens(), kTokensPerTask, find_terms);
  if (status.ok()) *p.loss = std::accumulate(p.terms, p.terms + p.in.tokens(), 0.0);
  return status;
}

Status run(const LossGradientParams& p, const Cpu&) {
  const int experts = p.in.experts;
  return cpu::parallel_for(p.in.tokens(), kTokensPerTask, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      std::vector<float> gradient(experts);
      if (!p.in.is_padding(token)) {
        const LogitRow row(p.in, token);
        const SerialTokenLoss loss(p.in, token, row);
        for (int e = 0; e < experts; ++e) gradient[e] = *p.d_loss * loss.gradient(e);
      }
      cpu::write(gradient.data(), experts, p.d_logits, token * experts);
    }
  });
}

}  // namespace paddle_moe
