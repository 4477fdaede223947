// Ops run without Python's lock, so several threads may change one load or bias at once.
#include "kernels/routing/load.h"

#include <numeric>
#include <vector>

namespace paddle_moe {

Status run(const CountLoadParams& p, const Cpu&) {
  std::vector<int64_t> counts(p.experts);
  for (int pair = 0; pair < p.pairs; ++pair) {
    const int64_t id = p.expert_ids[pair];
    if (id >= 0 && id < p.experts) ++counts[id];
  }
  for (int e = 0; e < p.experts; ++e) {
#pragma omp atomic
    p.load[e] += counts[e];
  }
  return {};
}

Status run(const BalanceParams& p, const Cpu&) {
  std::vector<int64_t> load(p.experts);
  for (int e = 0; e < p.experts; ++e)
    load[e] = __atomic_exchange_n(&p.load[e], 0, __ATOMIC_RELAXED);
  const int64_t total = std::accumulate(load.begin(), load.end(), int64_t{0});
  for (int e = 0; e < p.experts; ++e) {
#pragma omp atomic
    p.selection_bias[e] += p.rate * bias_direction(load[e], total, p.experts);
  }
  return {};
}

}  // namespace paddle_moe
