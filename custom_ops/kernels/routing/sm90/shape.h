// How many_tokens.cu cuts up a product.
#pragma once

#include <array>
#include <cmath>

#include "kernels/gemm/sm90/config.h"
#include "kernels/routing/score.h"

namespace paddle_moe::sm90 {

constexpr int kMostSplits = 8;  // the largest portable cluster

// As many warpgroups as have registers for their sums.
constexpr int most_groups(int tokens) { return tokens <= 128 ? 4 : 3; }

struct ScoreShape {
  int groups, tokens, splits;
  int twins;  // tiles in a cluster: 1, or 2 if they divide the expert tiles

  MOE_HOST_DEVICE int experts() const { return groups * kLine; }
  MOE_HOST_DEVICE int slot_bytes() const { return (tokens + experts()) * kLineBytes; }
  MOE_HOST_DEVICE int sum_stride() const { return experts() + 4; }  // spreads tokens over banks
  MOE_HOST_DEVICE int expert_tiles(const ScoreParams& p) const {
    return ceil_div(p.experts, experts());
  }
  int cluster() const { return splits * twins; }
  int sum_bytes() const { return tokens * sum_stride() * sizeof(float); }
  int steps(const ScoreParams& p) const { return ceil_div(p.hidden, kLine * splits); }
  int64_t blocks(const ScoreParams& p) const {
    return int64_t{ceil_div(p.tokens, tokens)} * expert_tiles(p) * splits;
  }
};

// For each cluster size, how many blocks run at once with an SM each.
using ResidentBlocks = std::array<int, kMostSplits + 1>;

// Only the order of two costs means anything. The weights are fitted so that, on an H100 and an
// H200, the cheapest shape is near the fastest of a sweep over 32 to 16384 tokens.
inline double cost(const ScoreShape& shape, const ScoreParams& p, const ResidentBlocks& resident) {
  const double blocks = shape.blocks(p), steps = shape.steps(p), area = shape.groups * shape.tokens;
  const double waves = std::ceil(blocks / resident[shape.cluster()]);
  const double loop = steps * (10 + 6.1 * shape.groups + 0.025 * area);
  const double sum = area * (4.6 * (shape.splits - 1) + 0.91) / shape.splits;
  const double traffic = steps * (0.019 * shape.groups + 0.0024 * shape.tokens / shape.twins);
  const double products = 0.22 * steps * area + 1.1 * sum;
  return std::max(waves * (230 * shape.twins + loop + sum) + blocks * traffic, waves * products);
}

inline ScoreShape choose_shape(const ScoreParams& p, const ResidentBlocks& resident) {
  ScoreShape best{};
  double least = INFINITY;
  for (int tokens = kRowStep; tokens <= kMaxRows; tokens += kRowStep) {
    for (int groups = 1; groups <= most_groups(tokens); ++groups) {
      for (int twins : {1, 2}) {
        ScoreShape shape{groups, tokens, 1, twins};
        if (shape.expert_tiles(p) % twins != 0) continue;
        for (; shape.cluster() <= kMostSplits; ++shape.splits) {
          if (const double each = cost(shape, p, resident); each < least)
            least = each, best = shape;
        }
      }
    }
  }
  return best;
}

}  // namespace paddle_moe::sm90
