// The tile shape, the split of K and the stages of many_tokens.cu.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/arch/sm90/layout.h"
#include "kernels/routing/score.h"

namespace paddle_moe::sm90 {

constexpr int kMostBlocks = 8;     // the largest portable cluster
constexpr int kMostMulticast = 4;  // Each warp of a consumer signals one peer.
constexpr int kMostStages = 14;
constexpr int kMostSharedBytes = 226 * 1024;
constexpr int kFragmentTokens = 8;  // see split_k.cuh

// The accumulators must fit in registers, and float32 weights need two sets of them.
constexpr int most_consumers(int tokens, bool float_weights) {
  return float_weights ? 2 : (tokens <= 128 ? 4 : 3);
}
constexpr int most_tokens(bool float_weights) { return float_weights ? 128 : kMostMmaN; }

// The tile widths are kMmaNStep and those that follow it. Each is a kernel of its own.
constexpr int next_width(int tokens, bool float_weights) {
  return tokens + (float_weights && tokens > kMmaNStep ? 2 : 1) * kMmaNStep;
}

struct ScoreShape {
  int consumers, tokens;
  int splits;          // a power of two
  int multicast;       // the tiles of a cluster; it divides expert_tiles()
  bool float_weights;  // a step then has two lines of each expert, and there is no multicast

  MOE_HOST_DEVICE int experts() const { return consumers * kLine; }
  MOE_HOST_DEVICE int consumer_threads() const { return consumers * kGroupThreads; }
  MOE_HOST_DEVICE int weight_lines() const { return experts() << float_weights; }
  MOE_HOST_DEVICE int stage_bytes() const { return (tokens + weight_lines()) * kLineBytes; }
  MOE_HOST_DEVICE int fragments() const { return tokens / kFragmentTokens; }
  MOE_HOST_DEVICE int fragment_bytes() const { return consumer_threads() * 4 * sizeof(float); }
  MOE_HOST_DEVICE int cluster() const { return splits * multicast; }
  MOE_HOST_DEVICE int expert_tiles(const ScoreParams& p) const {
    return ceil_div(p.experts, experts());
  }
  int inbox_bytes() const {
    return ceil_div(fragments(), splits) * (splits - 1) * fragment_bytes();
  }
  int steps(const ScoreParams& p) const { return ceil_div(p.hidden, kLine * splits); }
  int stages_in(int bytes) const { return (bytes - inbox_bytes()) / stage_bytes(); }

  // Small tiles leave room for a second block, so that launches overlap and clusters always fit.
  int stages(const ScoreParams& p) const {
    const int in_half = stages_in(111 * 1024);
    const bool is_small = in_half >= 4 && steps(p) <= 28;
    return std::min({steps(p), kMostStages, is_small ? in_half : stages_in(kMostSharedBytes)});
  }

  int64_t blocks(const ScoreParams& p) const {
    return int64_t{ceil_div(p.tokens, tokens)} * expert_tiles(p) * splits;
  }
};

// For each cluster size, how many blocks run at once with an SM each.
using ResidentBlocks = std::array<int, kMostBlocks + 1>;

// Only the order of two costs means anything. The constants are fitted so that, on an H100 and an
// H200, the cheapest shape is near the fastest of a sweep over 32 to 24576 tokens.
inline double cost(const ScoreShape& shape, const ScoreParams& p, const ResidentBlocks& resident) {
  const double blocks = shape.blocks(p), steps = shape.steps(p),
               area = shape.consumers * shape.tokens;
  const double waves = std::ceil(blocks / resident[shape.cluster()]);
  if (shape.float_weights)
    return waves * (478 * steps + 39 * area) + 0.32 * blocks * steps * shape.consumers;
  const double loads = steps * (51 * shape.consumers + 0.28 * shape.tokens);
  const double reduction = 8.9 * area * (shape.splits - 1) / shape.splits;
  const double traffic =
      2.9 + steps * (0.036 * shape.consumers + 0.009 * shape.tokens / shape.multicast);
  const double mma_time = area * (0.78 * steps + 19);
  return std::max(waves * (1900 + 190 * shape.multicast + loads + reduction) + blocks * traffic,
                  waves * mma_time);
}

// Of a shape, only the splits change the results' bits. `splits` is 0 to leave them free.
inline ScoreShape choose_shape(const ScoreParams& p, const ResidentBlocks& resident,
                               int splits = 0) {
  ScoreShape best{};
  double least = INFINITY;
  const bool floats = p.w.dtype == DType::kFloat32;
  for (int tokens = kMmaNStep; tokens <= most_tokens(floats); tokens = next_width(tokens, floats)) {
    for (int consumers = 1; consumers <= most_consumers(tokens, floats); ++consumers) {
      for (int multicast = 1; multicast <= (floats ? 1 : kMostMulticast); ++multicast) {
        ScoreShape shape{consumers, tokens, 1, multicast, floats};
        if (shape.expert_tiles(p) % multicast != 0) continue;
        for (; shape.cluster() <= kMostBlocks; shape.splits *= 2) {
          if (shape.stages_in(kMostSharedBytes) < 3 || (splits && shape.splits != splits)) continue;
          if (const double each = cost(shape, p, resident); each < least)
            least = each, best = shape;
        }
      }
    }
  }
  return best;
}

}  // namespace paddle_moe::sm90
