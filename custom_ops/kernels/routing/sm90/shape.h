// How many_tokens.cu cuts up a product.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/arch/sm90/layout.h"
#include "kernels/routing/score.h"

namespace paddle_moe::sm90 {

constexpr int kMostBlocks = 8;  // the largest portable cluster
constexpr int kMostTwins = 4;   // a warp of each group tells one
constexpr int kMostSlots = 14;
constexpr int kMostSharedBytes = 226 * 1024;
constexpr int kPieceTokens = 8;  // see split_sums.cuh

// As many warpgroups as have registers for their sums. Float32 weights need two sets of those.
constexpr int most_groups(int tokens, bool float_weights) {
  return float_weights ? 2 : (tokens <= 128 ? 4 : 3);
}
constexpr int most_tokens(bool float_weights) { return float_weights ? 128 : kMostMmaN; }

// The tile widths are kRowStep and those that follow it. Each is a kernel to compile.
constexpr int next_width(int tokens, bool float_weights) {
  return tokens + (float_weights && tokens > kMmaNStep ? 2 : 1) * kMmaNStep;
}

struct ScoreShape {
  int groups, tokens;
  int splits;          // a power of two
  int twins;           // the tiles of a cluster, a divisor of the expert tiles
  bool float_weights;  // a step then has two lines of each expert, and there are no twins

  MOE_HOST_DEVICE int experts() const { return groups * kLine; }
  MOE_HOST_DEVICE int math_threads() const { return groups * 128; }
  MOE_HOST_DEVICE int weight_lines() const { return experts() << float_weights; }
  MOE_HOST_DEVICE int slot_bytes() const { return (tokens + weight_lines()) * kLineBytes; }
  MOE_HOST_DEVICE int pieces() const { return tokens / kPieceTokens; }
  MOE_HOST_DEVICE int place_bytes() const { return math_threads() * 4 * sizeof(float); }
  MOE_HOST_DEVICE int cluster() const { return splits * twins; }
  MOE_HOST_DEVICE int expert_tiles(const ScoreParams& p) const {
    return ceil_div(p.experts, experts());
  }
  int inbox_bytes() const { return ceil_div(pieces(), splits) * (splits - 1) * place_bytes(); }
  int steps(const ScoreParams& p) const { return ceil_div(p.hidden, kLine * splits); }
  int slots_in(int bytes) const { return (bytes - inbox_bytes()) / slot_bytes(); }

  // Small tiles leave room for a second block, so that launches overlap and clusters always fit.
  int slots(const ScoreParams& p) const {
    const int in_half = slots_in(111 * 1024);
    const bool is_small = in_half >= 4 && steps(p) <= 28;
    return std::min({steps(p), kMostSlots, is_small ? in_half : slots_in(kMostSharedBytes)});
  }

  int64_t blocks(const ScoreParams& p) const {
    return int64_t{ceil_div(p.tokens, tokens)} * expert_tiles(p) * splits;
  }
};

// For each cluster size, how many blocks run at once with an SM each.
using ResidentBlocks = std::array<int, kMostBlocks + 1>;

// Only the order of two costs means anything. The weights are fitted so that, on an H100 and an
// H200, the cheapest shape is near the fastest of a sweep over 32 to 24576 tokens.
inline double cost(const ScoreShape& shape, const ScoreParams& p, const ResidentBlocks& resident) {
  const double blocks = shape.blocks(p), steps = shape.steps(p), area = shape.groups * shape.tokens;
  const double waves = std::ceil(blocks / resident[shape.cluster()]);
  if (shape.float_weights)
    return waves * (478 * steps + 39 * area) + 0.32 * blocks * steps * shape.groups;
  const double loads = steps * (51 * shape.groups + 0.28 * shape.tokens);
  const double sum = 8.9 * area * (shape.splits - 1) / shape.splits;
  const double traffic = 2.9 + steps * (0.036 * shape.groups + 0.009 * shape.tokens / shape.twins);
  const double products = area * (0.78 * steps + 19);
  return std::max(waves * (1900 + 190 * shape.twins + loads + sum) + blocks * traffic,
                  waves * products);
}

inline ScoreShape choose_shape(const ScoreParams& p, const ResidentBlocks& resident) {
  ScoreShape best{};
  double least = INFINITY;
  const bool floats = p.w.dtype == DType::kFloat32;
  for (int tokens = kMmaNStep; tokens <= most_tokens(floats); tokens = next_width(tokens, floats)) {
    for (int groups = 1; groups <= most_groups(tokens, floats); ++groups) {
      for (int twins = 1; twins <= (floats ? 1 : kMostTwins); ++twins) {
        ScoreShape shape{groups, tokens, 1, twins, floats};
        if (shape.expert_tiles(p) % twins != 0) continue;
        for (; shape.cluster() <= kMostBlocks; shape.splits *= 2) {
          if (shape.slots_in(kMostSharedBytes) < 3) continue;
          if (const double each = cost(shape, p, resident); each < least)
            least = each, best = shape;
        }
      }
    }
  }
  return best;
}

}  // namespace paddle_moe::sm90
