// What token choice and expert choice share.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels/routing/route.h"

namespace paddle_moe::cpu {

inline Scorer softmax(const std::vector<float>& logits) {
  float most = -INFINITY;
  for (float logit : logits) most = std::fmax(most, logit);
  double sum = 0;
  for (float logit : logits) sum += std::exp(logit - most);
  return {ScoreFunction::kSoftmax, most, static_cast<float>(sum)};
}

// Every index, those of the `count` greatest keys first and in order; the lower index wins a tie.
inline std::vector<int> best_first(const std::vector<uint32_t>& keys, int count) {
  std::vector<int> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + count, order.end(),
                    [&](int a, int b) { return keys[a] != keys[b] ? keys[a] > keys[b] : a < b; });
  return order;
}

}  // namespace paddle_moe::cpu
