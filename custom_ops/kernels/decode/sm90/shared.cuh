// The decode kernel's shared memory: a ring of slots, whose size follows the batch, then this.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/decode/sm90/config.h"
#include "kernels/gemm/sm90/operands.cuh"

namespace paddle_moe::sm90::decode {

constexpr int kGatherThreads = 64;

constexpr int consumer_threads(Variant variant) { return consumers(variant) * kGroupThreads; }
constexpr int block_threads(Variant variant) { return consumer_threads(variant) + kGroupThreads; }

struct QueuedTask : Task {
  int16_t pairs[kMostBatchRows];
  int16_t sources[kMostBatchRows];  // the rows that they read
};

// The queue needs no "free" barriers. The loader announces task n only after it has loaded task
// n − 1, for which every role must have begun task n − 1 − slots.
constexpr int kQueuedTasks = kMostStages + 2;

struct CounterUpdate {
  int32_t* counter;
  int amount;
};

struct alignas(16) Shared {
  Barrier announced[kQueuedTasks];
  Barrier full[kMostStages];      // the weights have arrived
  Barrier gathered[kMostStages];  // the rows have
  Barrier empty[kMostStages];     // each math warp is done with them
  Barrier update_full, update_empty;
  QueuedTask tasks[kQueuedTasks];
  CounterUpdate update;
  int routed_batches;
};

// What follows Shared has an entry for each pair, and there are no more batches than pairs.
struct Memory {
  uint8_t* pipeline;
  Shared& shared;
  int16_t* experts;  // each pair's, or −1
  Batch* batches;

  __device__ Memory(const ExpertsParams& p, uint8_t* memory)
      : pipeline(memory),
        shared(*reinterpret_cast<Shared*>(memory + p.stages * p.stage_bytes)),
        experts(reinterpret_cast<int16_t*>(&shared + 1)),
        batches(reinterpret_cast<Batch*>(experts + padded_pairs(p))) {}

  MOE_HOST_DEVICE static int pairs(const ExpertsParams& p) {
    return p.tokens * p.stacks[kRoutedStack].choices;
  }

  // They are read eight at a time.
  MOE_HOST_DEVICE static int padded_pairs(const ExpertsParams& p) { return (pairs(p) + 7) & -8; }

  static int bytes_after_stages(const ExpertsParams& p) {
    return sizeof(Shared) + padded_pairs(p) * (sizeof(int16_t) + sizeof(Batch));
  }

  __device__ Queue queue(const ExpertsParams& p) const {
    return {p.partitions, batches, shared.routed_batches, p.tokens, p.batch_rows};
  }
};

// A slot holds weights, rows and scales. A task's last slot then takes its activations.
template <Variant kVariant>
struct StageLayout {
  static constexpr int kRows = step_weight_bytes(kVariant);

  MOE_HOST_DEVICE static int line_bytes(const ExpertsParams& p) {
    return p.batch_rows * kLineBytes;
  }

  MOE_HOST_DEVICE static int scales(const ExpertsParams& p) {
    return kRows + step_lines(kVariant) * line_bytes(p);
  }

  // The swizzle needs multiples of 1024.
  static int bytes(const ExpertsParams& p) {
    return scales(p) + (format_of(kVariant) == Format::kUnquantized ? 0
                        : format_of(kVariant) == Format::kFp8       ? 2048
                                                                    : 1024);
  }
  static_assert(sizeof(StepScales) <= 2048 && sizeof(StepScales::weights) == 1024);
  static_assert((tile_boxes(kVariant) - step_lines(kVariant)) * kMostBatchRows * kLineBytes <=
                kRows);
};

// Shows the compiler that a warp's lanes agree, so that it keeps descriptors in uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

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
