#include "kernels/routing/plan.h"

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
    p.record_pair(pair, expert < 0 ? -1 : counters[expert]++);
  }
  return {};
}

}  // namespace paddle_moe
