// The Hopper decode kernel's configuration, and what its roles share.
#pragma once

#include "kernels/decode/memory.cuh"
#include "kernels/formats/sm90.cuh"

namespace paddle_moe::sm90::decode {

using namespace paddle_moe::decode;

constexpr int kMostStages = 10;

// A stage holds weights, scales and rows. A task's last stage then takes its activations.
template <class T, class F, bool kNarrow = false>
struct KernelConfig {
  using Element = T;
  static constexpr bool kHasVariants = kMayHaveZeroPoints<F>, kHasFinestGroups = false;
  using Format = HopperFormat<T, F>;
  static constexpr bool kQuantizesInput = F::kQuantizesInput;
  static constexpr TileShape kTile = kNarrow ? narrow_tile() : wide_tile(F::kBits);
  static constexpr int kConsumers = kTile.consumers, kBoxes = kConsumers * kConsumerBoxes;
  static constexpr int kLines = kTile.step_k / Format::kLineK;
  static constexpr int kConsumerThreads = kConsumers * kGroupThreads, kGatherThreads = 64;
  static constexpr int kThreads = kConsumerThreads + kGroupThreads;

  static constexpr int kScalesAt = kBoxes * kLines * Format::kWeightBoxBytes;
  static_assert(kScalesAt == kTile.step_bytes());
  // The swizzle needs a multiple of 1024.
  static constexpr int kRowsAt = kScalesAt + ceil_div(Format::kScaleBytes, 1024) * 1024;
  static_assert((kBoxes - kLines) * kMostBatchRows * kLineBytes <= kRowsAt);

  MOE_HOST_DEVICE static int line_bytes(const ExpertsParams& p) {
    return p.batch_rows * kLineBytes;
  }
  static int stage_bytes(const ExpertsParams& p) { return kRowsAt + kLines * line_bytes(p); }
};

// int4 in groups of 32 with zero points has the most loops. A kernel of its own keeps them close to
// the rest of its code, which shortens a call of few tokens.
template <class T, class F>
struct FinestGroupsConfig : KernelConfig<T, F> {
  static constexpr bool kHasFinestGroups = true;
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
  uint4 zeros;  // for the MMA columns that must add nothing
  QueuedTask tasks[kQueuedTasks];
  CounterUpdate update;
  int routed_batches;
};

using Memory = BlockMemory<Shared>;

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
