#include "kernels/routing/load.h"

#include <numeric>

namespace paddle_moe {

Status run(const CountLoadParams& p, const Cpu&) {
  for (int pair = 0; pair < p.pairs; ++pair) {
    const int64_t id = p.expert_ids[pair];
    if (id >= 0 && id < p.experts) ++p.load[id];
  }
  return {};
}

Status run(const BalanceParams& p, const Cpu&) {
  const int64_t total = std::accumulate(p.load, p.load + p.experts, int64_t{0});
  for (int e = 0; e < p.experts; ++e) {
    p.selection_bias[e] += p.rate * bias_direction(p.load[e], total, p.experts);
    p.load[e] = 0;
  }
  return {};
}

}  // namespace paddle_moe
