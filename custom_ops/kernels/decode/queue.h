// The decode kernel's queue of tasks. Plain integer arithmetic, which the tests run on the CPU.
//
// A batch is some of one expert's rows, and a task is one batch by one tile of N by one
// split of K. A task needs only tasks of lower numbers, so a block waits only for what
// running blocks have claimed.
#pragma once

#include <cstdint>

#include "kernels/common/arithmetic.h"

namespace paddle_moe {

enum { kSharedStack, kRoutedStack, kStacks };

// For 0 ≤ a < 2²¹. A block's first load waits for several of these, and an integer division is
// far slower.
MOE_HOST_DEVICE int quotient(int a, int b) {
#ifdef __CUDA_ARCH__
  return __fdividef(a + 0.5f, b);
#else
  return a / b;
#endif
}

// How a stack of experts is divided into tasks.
struct Partition {
  // Each array has an entry for each of the two GEMMs.
  int tiles[2];
  int steps[2];  // along K
  int splits[2];
  int split_steps[2];

  int split_tiles;  // the tiles of the first GEMM that make one split's input in the second

  MOE_HOST_DEVICE int tasks(int gemm) const { return tiles[gemm] * splits[gemm]; }
};

struct Batch {
  int16_t expert;
  int16_t index;  // among its expert's batches, which are adjacent
  int16_t count;  // the rows of them all
};

struct Task {
  int stack;  // kStacks when no task is left
  int gemm;   // 0 for the first, 1 for the second
  int expert;
  int first_row, rows;  // among its expert's pairs, in their order
  int tile, split;
  int first_step, end_step;
  int counter;  // of `ready`: a first GEMM adds one to it, and a second awaits `awaited`
  int awaited;
};

struct Queue {
  const Partition* partitions;  // [kStacks]; an absent stack has no tiles
  const Batch* routed;          // [routed_batches]
  int routed_batches;
  int tokens;
  int batch_rows;

  MOE_HOST_DEVICE int batches(int stack) const {
    return stack == kRoutedStack ? routed_batches : quotient(tokens + batch_rows - 1, batch_rows);
  }

  MOE_HOST_DEVICE int tasks(int stack, int gemm) const {
    return batches(stack) * partitions[stack].tasks(gemm);
  }

  MOE_HOST_DEVICE Task task(int number) const {
    int kind = 0;
    for (int i = 0; i < 2 * kStacks; ++i) {
      const int count = tasks(i % kStacks, i / kStacks);
      if (kind == i && number >= count) number -= count, ++kind;
    }
    return kind < 2 * kStacks ? task(kind % kStacks, kind / kStacks, number) : Task{kStacks};
  }

 private:
  MOE_HOST_DEVICE Task task(int stack, int gemm, int number) const {
    const Partition& partition = partitions[stack];
    const int near = quotient(number, partition.tasks(gemm));
    const Batch batch =
        stack == kRoutedStack ? routed[near] : Batch{0, int16_t(near), int16_t(tokens)};
    // An expert's batches take each tile one after the other, so that its weights are read once.
    const int first_batch = near - batch.index,
              siblings = quotient(batch.count + batch_rows - 1, batch_rows);
    number -= first_batch * partition.tasks(gemm);
    const int place = quotient(number, siblings), index = number - place * siblings;
    // In the first GEMM a tile's splits are adjacent, because the last adds them up. In the second
    // GEMM the splits come in the order in which their inputs become ready.
    const int minor = gemm ? partition.tiles[1] : partition.splits[0];
    const int high = quotient(place, minor), low = place - high * minor;
    const int tile = gemm ? low : high, split = gemm ? high : low;
    const int input = gemm ? split : quotient(tile, partition.split_tiles);
    const int first_step = split * partition.split_steps[gemm];
    return {stack,
            gemm,
            batch.expert,
            index * batch_rows,
            lesser(batch.count - index * batch_rows, batch_rows),
            tile,
            split,
            first_step,
            lesser(first_step + partition.split_steps[gemm], partition.steps[gemm]),
            (first_batch + index) * partition.splits[1] + input,
            lesser(partition.split_tiles, partition.tiles[0] - input * partition.split_tiles)};
  }
};

}  // namespace paddle_moe
