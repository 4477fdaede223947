// How long a K step is on sm80, and how many stages and blocks an SM's shared memory holds.
#pragma once

#include "kernels/formats/boxes.h"

namespace paddle_moe::sm80 {

constexpr int kMostStages = 4;
constexpr int kLeastSharedBytes = 99 * 1024;  // of a block, on any card

// The rows of a tile if an SM has two blocks, since a thread then has only 128 registers.
constexpr int most_rows_of_two_blocks(bool may_have_zero_points) {
  return may_have_zero_points ? 32 : 48;
}

// A step has one line of each row, so that two stages fit any card. FP8 has a whole block of its
// scales. With few rows, 4-bit weights have two lines, because a step also has a fixed cost in
// instructions, and those are their limit.
constexpr int narrow_step_k(int weight_bits, bool quantizes_input) {
  return quantizes_input || weight_bits == 4 ? kScaleBlock : kLine;
}

struct Residency {
  int blocks, stages;

  // `limit` is the most shared memory of one block. Each block needs two stages and `other_bytes`.
  static constexpr Residency of(int most_blocks, int limit, int stage_bytes, int other_bytes) {
    constexpr int kReserved = 1024;  // by the system, for each block
    const int share = (limit + kReserved) / most_blocks - kReserved;
    const int stages = lesser((share - other_bytes) / stage_bytes, kMostStages);
    if (stages < 2 && most_blocks > 1) return of(most_blocks - 1, limit, stage_bytes, other_bytes);
    return {most_blocks, stages};
  }
};

}  // namespace paddle_moe::sm80
