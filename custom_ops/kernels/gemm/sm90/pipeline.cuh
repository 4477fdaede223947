// Shared memory, and the barriers by which the kernel's roles hand it to each other.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/common/launch.cuh"
#include "kernels/gemm/sm90/barrier.cuh"
#include "kernels/gemm/sm90/operands.cuh"

namespace paddle_moe::sm90 {

constexpr int kGatherThreads = kGroupThreads;
constexpr int kThreads = (kMathGroups + 2) * kGroupThreads;
constexpr int kMathThreads = kMathGroups * kGroupThreads;
constexpr int kMathWarps = kMathThreads / 32;

constexpr int kMathRegisters = 224;
constexpr int kTransferRegisters = 32;
static_assert((kMathGroups * kMathRegisters + 2 * kTransferRegisters) * kGroupThreads <= 64 * 1024);

// A slot holds one depth step's operands. After a tile's last steps it holds one math group's
// output instead, so that stores overlap the next tile without a buffer of their own.
union alignas(1024) Slot {
  struct {
    uint8_t weights[kWeightBoxes][kWeightBoxBytes];
    uint8_t rows[kMaxRows][kLineBytes];
  };
  struct {  // quantised formats have fewer rows, which leaves room for their scales
    uint8_t
        quantized_operands[kWeightBoxes * kWeightBoxBytes + most_rows(Format::kInt8) * kLineBytes];
    StepScales scales;
  };
  uint8_t out[kProducts][kMaxRows][kLineBytes];
  struct {  // see training.cuh
    uint8_t pieces[kWeightBoxes][3][kRowBox][kLineBytes];
    float warp_dots[kMathWarps][kRowBox];
    float row_weights[kRowBox];
  };
};

// The queue needs no "free" barriers. The loader announces tile n + 1 only after it has loaded
// tile n, for which every role must have finished tile n − 2.
constexpr int kQueuedTiles = 4;
static_assert(kSlots <= kMathGroups * (kQueuedTiles - 2));

using SlotCursor = Cursor<kSlots>;

struct Shared {
  Slot slots[kSlots];
  Tile tiles[kQueuedTiles];
  Segment depths[kQueuedTiles];  // in a weight's gradient, the rows that a tile sums over
  Barrier announced[kQueuedTiles];
  Barrier loaded[kSlots];    // the operands have arrived
  Barrier staged[kSlots];    // a math group's output is ready to store
  Barrier freed[kSlots];     // each math thread is done with it
  Barrier earlier_ended;     // the launch before has
  SlotCursor loader_cursor;  // between tiles, when the scheduler needs all the loader's registers

  __device__ void init(bool gathers, int staging_threads, int loader_arrivals = 1) {
    for (Barrier& barrier : announced) barrier.init(1);
    for (Barrier& barrier : loaded) barrier.init(loader_arrivals + gathers * kGatherThreads);
    for (Barrier& barrier : staged) barrier.init(staging_threads);
    for (Barrier& barrier : freed) barrier.init(kMathThreads);
    earlier_ended.init(1);
    loader_cursor = {};
    cutlass::arch::fence_barrier_init();
  }
};
static_assert(sizeof(Shared) <= kHopperSharedBytes);

// The slot that takes a math group's output, given the cursor after the tile's last step.
__device__ __forceinline__ int staging_slot(SlotCursor end, int group) {
  return SlotCursor{end.count - kMathGroups + group}.index();
}

// Calls f with each tile that this block is given, and with its depth if f takes that. Taken by
// reference they stay in shared memory, which spares registers.
template <class F>
__device__ __forceinline__ void for_each_tile(Shared& shared, F&& f) {
  for (Cursor<kQueuedTiles> queue;; ++queue.count) {
    wait(shared.announced[queue.index()], queue.parity());
    const Tile& tile = shared.tiles[queue.index()];
    if (tile.expert < 0) return;
    if constexpr (std::is_invocable_v<F, Tile>) {
      f(tile);
    } else {
      f(tile, shared.depths[queue.index()]);
    }
  }
}

// Gives each warp its role: 0 to 7 are the two math groups, 8 loads, 9 stores, 10 waits for the
// launch before, and 12 to 15 gather.
template <class Math, class Loader, class Storer, class Gatherer>
__device__ __forceinline__ void run_roles(Shared& shared, bool starts_early, Math&& math,
                                          Loader&& loader, Storer&& storer, Gatherer&& gatherer) {
  // The shuffle shows the compiler that a warp's lanes agree.
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  __syncthreads();
  if (!starts_early) await_earlier_kernels();
  if (warp < kMathWarps) {
    cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
    math(warp / 4);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kTransferRegisters>();
    if (warp == kMathWarps) {
      loader();
    } else if (warp == kMathWarps + 1) {
      storer();
    } else if (warp == kMathWarps + 2) {
      await_earlier_kernels();
      if (threadIdx.x % 32 == 0) shared.earlier_ended.arrive();
    } else if (warp >= kMathWarps + 4) {
      gatherer(threadIdx.x % kGatherThreads);
    }
  }
}

}  // namespace paddle_moe::sm90
