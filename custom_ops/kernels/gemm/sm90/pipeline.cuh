// Shared memory, and the barriers by which the kernel's roles hand it to each other.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/arch/sm90/barrier.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/gemm/sm90/operands.cuh"

namespace paddle_moe::sm90 {

constexpr int kGatherThreads = kGroupThreads;
constexpr int kThreads = (kConsumers + 2) * kGroupThreads;
constexpr int kConsumerThreads = kConsumers * kGroupThreads;
constexpr int kConsumerWarps = kConsumerThreads / 32;

constexpr int kConsumerRegisters = 224;
constexpr int kProducerRegisters = 32;
static_assert((kConsumers * kConsumerRegisters + 2 * kProducerRegisters) * kGroupThreads <=
              64 * 1024);

// A slot holds one depth step's operands. After a tile's last steps it holds one math group's
// output instead, so that stores overlap the next tile without a buffer of their own.
union alignas(1024) Stage {
  struct {
    uint8_t weights[kWeightBoxes][kBoxBytes];
    uint8_t rows[kMaxRows][kLineBytes];
  };
  struct {  // quantised formats have fewer rows, which leaves room for their scales
    uint8_t quantized_operands[kWeightBoxes * kBoxBytes + most_rows(Format::kInt8) * kLineBytes];
    StepScales scales;
  };
  uint8_t out[kConsumerBoxes][kMaxRows][kLineBytes];
  struct {  // see training.cuh
    uint8_t pieces[kWeightBoxes][3][kRowBox][kLineBytes];
    float warp_dots[kConsumerWarps][kRowBox];
    float row_weights[kRowBox];
  };
};

// The queue needs no "free" barriers. The loader announces tile n + 1 only after it has loaded
// tile n, for which every role must have finished tile n − 2.
constexpr int kQueuedTiles = 4;
static_assert(kStages <= kConsumers * (kQueuedTiles - 2));

using StageCursor = FixedPipelineState<kStages>;

struct Shared {
  Stage stages[kStages];
  Tile tiles[kQueuedTiles];
  Segment k_ranges[kQueuedTiles];  // in a weight's gradient, the rows that a tile sums over
  Barrier announced[kQueuedTiles];
  Barrier full[kStages];          // the operands have arrived
  Barrier output_ready[kStages];  // a math group's output is ready to store
  Barrier empty[kStages];         // each math thread is done with it
  Barrier earlier_ended;          // the launch before has
  StageCursor
      producer_cursor;  // between tiles, when the scheduler needs all the loader's registers

  __device__ void init(bool gathers, int output_threads, int producer_arrivals = 1) {
    for (Barrier& barrier : announced) barrier.init(1);
    for (Barrier& barrier : full) barrier.init(producer_arrivals + gathers * kGatherThreads);
    for (Barrier& barrier : output_ready) barrier.init(output_threads);
    for (Barrier& barrier : empty) barrier.init(kConsumerThreads);
    earlier_ended.init(1);
    producer_cursor = {};
    cutlass::arch::fence_barrier_init();
  }
};
static_assert(sizeof(Shared) <= kHopperSharedBytes);

// The slot that takes a math group's output, given the cursor after the tile's last step.
__device__ __forceinline__ int output_stage(StageCursor end, int group) {
  return StageCursor{end.count - kConsumers + group}.index();
}

// Calls f with each tile that this block is given, and with its depth if f takes that. Taken by
// reference they stay in shared memory, which spares registers.
template <class F>
__device__ __forceinline__ void for_each_tile(Shared& shared, F&& f) {
  for (FixedPipelineState<kQueuedTiles> queue;; ++queue.count) {
    wait(shared.announced[queue.index()], queue.parity());
    const Tile& tile = shared.tiles[queue.index()];
    if (tile.expert < 0) return;
    if constexpr (std::is_invocable_v<F, Tile>) {
      f(tile);
    } else {
      f(tile, shared.k_ranges[queue.index()]);
    }
  }
}

// Gives each warp its role: 0 to 7 are the two math groups, 8 loads, 9 stores, 10 waits for the
// launch before, and 12 to 15 gather.
template <class Math, class Loader, class Storer, class Gatherer>
__device__ __forceinline__ void run_roles(Shared& shared, bool starts_early, Math&& consumer,
                                          Loader&& producer, Storer&& storer, Gatherer&& gatherer) {
  // The shuffle shows the compiler that a warp's lanes agree.
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  __syncthreads();
  if (!starts_early) await_earlier_kernels();
  if (warp < kConsumerWarps) {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    consumer(warp / 4);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp == kConsumerWarps) {
      producer();
    } else if (warp == kConsumerWarps + 1) {
      storer();
    } else if (warp == kConsumerWarps + 2) {
      await_earlier_kernels();
      if (threadIdx.x % 32 == 0) shared.earlier_ended.arrive();
    } else if (warp >= kConsumerWarps + 4) {
      gatherer(threadIdx.x % kGatherThreads);
    }
  }
}

}  // namespace paddle_moe::sm90
