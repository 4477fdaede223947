#include "kernels/routing/plan.h"

#include <numeric>

namespace paddle_moe {

Status run(const PlanParams& p, const Cpu&) {
  std::fill_n(p.counts, p.experts, 0);
  for (int pair = 0; pair < p.pairs; ++pair) {
    if (const int expert = p.expert_of(pair); expert >= 0) ++p.counts[expert];
  }
  std::exclusive_scan(p.counts, p.counts + p.experts, p.starts, 0);
  int32_t* next_row = p.scratch;
  std::copy_n(p.starts, p.experts, next_row);
  for (int pair = 0; pair < p.pairs; ++pair) {
    const int expert = p.expert_of(pair);
    p.token_rows[pair] = expert < 0 ? -1 : next_row[expert]++;
    if (expert >= 0) p.row_tokens[p.token_rows[pair]] = pair / p.top_k;
  }
  return {};
}

}  // namespace paddle_moe
