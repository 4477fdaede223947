// The decode kernel's configuration and its shared memory. That holds the stages, whose size
// follows the batch, then Shared, and then the block's plan.
#pragma once

#include "kernels/decode/sm90/config.h"
#include "kernels/formats/sm90.cuh"

namespace paddle_moe::sm90::decode {

// A stage holds weights, rows and scales. A task's last stage then takes its activations.
template <class T, class F, bool kNarrow = false>
struct KernelConfig {
  using Element = T;
  using Format = HopperFormat<T, F>;
  static constexpr bool kQuantizesInput = F::kQuantizesInput;
  static constexpr TileShape kTile = kNarrow ? narrow_tile() : wide_tile(F::kBits);
  static constexpr int kConsumers = kTile.consumers, kBoxes = kConsumers * kConsumerBoxes;
  static constexpr int kLines = kTile.step_k / Format::kLineK;
  static constexpr int kConsumerThreads = kConsumers * kGroupThreads, kGatherThreads = 64;
  static constexpr int kThreads = kConsumerThreads + kGroupThreads;

  static constexpr int kRowsAt = kBoxes * kLines * Format::kWeightBoxBytes;
  static_assert(kRowsAt == kTile.step_bytes());
  static_assert((kBoxes - kLines) * kMostBatchRows * kLineBytes <= kRowsAt);

  MOE_HOST_DEVICE static int line_bytes(const ExpertsParams& p) {
    return p.batch_rows * kLineBytes;
  }
  MOE_HOST_DEVICE static int scales_at(const ExpertsParams& p) {
    return kRowsAt + kLines * line_bytes(p);
  }

  // The swizzle needs a multiple of 1024.
  static int stage_bytes(const ExpertsParams& p) {
    return scales_at(p) + ceil_div(Format::kScaleBytes, 1024) * 1024;
  }
};

struct QueuedTask : Task {
  int16_t pairs[kMostBatchRows];
  int16_t sources[kMostBatchRows];  // the rows that they read
};

// The queue needs no "empty" barriers. The producer announces task n only after it has loaded task
// n − 1, for which every role must have begun task n − 1 − stages.
constexpr int kQueuedTasks = kMostStages + 2;

struct CounterUpdate {
  int32_t* counter;
  int amount;
};

struct alignas(16) Shared {
  Barrier announced[kQueuedTasks];
  Barrier full[kMostStages];      // The weights have arrived.
  Barrier gathered[kMostStages];  // The rows have arrived.
  Barrier empty[kMostStages];     // Each consumer warp is done with both.
  Barrier update_full, update_empty;
  QueuedTask tasks[kQueuedTasks];
  CounterUpdate update;
  int routed_batches;
};

// What follows Shared has an entry for each pair, and there are no more batches than pairs.
struct Memory {
  uint8_t* stages;
  Shared& shared;
  int16_t* experts;  // each pair's, or −1
  Batch* batches;

  __device__ Memory(const ExpertsParams& p, uint8_t* memory)
      : stages(memory),
        shared(*reinterpret_cast<Shared*>(memory + p.stages * p.stage_bytes)),
        experts(reinterpret_cast<int16_t*>(&shared + 1)),
        batches(reinterpret_cast<Batch*>(experts + padded_pairs(p))) {}

  MOE_HOST_DEVICE static int pairs(const ExpertsParams& p) {
    return p.tokens * p.stacks[kRoutedStack].choices;
  }

  // The pairs are read eight at a time.
  MOE_HOST_DEVICE static int padded_pairs(const ExpertsParams& p) { return (pairs(p) + 7) & -8; }

  static int bytes_after_stages(const ExpertsParams& p) {
    return sizeof(Shared) + padded_pairs(p) * (sizeof(int16_t) + sizeof(Batch));
  }

  __device__ Queue queue(const ExpertsParams& p) const {
    return {p.partitions, batches, shared.routed_batches, p.tokens, p.batch_rows};
  }
};

template <class F>
__device__ __forceinline__ void for_each_task(const Shared& shared, F&& f) {
  for (FixedPipelineState<kQueuedTasks> queue;; ++queue.count) {
    wait(shared.announced[queue.index()], queue.parity());
    const QueuedTask& task = shared.tasks[queue.index()];
    if (uniform(task.stack) == kStacks) return;
    f(task);
  }
}

}  // namespace paddle_moe::sm90::decode
