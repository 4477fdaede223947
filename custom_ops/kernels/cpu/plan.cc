#include "kernels/routing/plan.h"

#include "kernels/cpu/floats.h"

namespace paddle_moe {

Status run(const PlanParams& p, const Cpu&) {
  int32_t* counters = p.scratch;  // first each expert's count, then its next position
  std::fill_n(counters, p.experts, 0);
  for (int pair = 0; pair < p.pairs; ++pair) {
    if (const int expert = p.expert_of(pair); expert >= 0) ++counters[expert];
  }
  for (int e = 0, start = 0; e < p.experts; ++e) {
    const int count = counters[e];
    counters[e] = p.record_expert(e, start, count, true);
    start += count;
  }
  for (int pair = 0; pair < p.pairs; ++pair) {
    const int expert = p.expert_of(pair);
    const int position = expert < 0 ? -1 : counters[expert]++;
    p.record_pair(pair, position);
    if (position >= 0 && p.row_weights) cpu::read(p.weights, pair, 1, p.row_weights + position);
  }
  return {};
}

}  // namespace paddle_moe
