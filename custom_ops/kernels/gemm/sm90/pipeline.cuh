// Shared memory, and the barriers by which the kernel's roles hand it to each other.
#pragma once

#include <cutlass/arch/barrier.h>

#include "kernels/gemm/sm90/config.h"

namespace paddle_moe::sm90 {

constexpr int kGroupThreads = 128;
constexpr int kGatherThreads = kGroupThreads;
constexpr int kThreads = (kMathGroups + 2) * kGroupThreads;

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// A slot holds one depth step's operands. After a tile's last steps it holds one math group's
// output instead, so that stores overlap the next tile without a buffer of their own.
union alignas(1024) Slot {
  struct {
    uint8_t weights[kWeightBoxes][kWeightBoxBytes];
    uint8_t rows[kMaxRows][kLineBytes];
  };
  uint8_t out[kProducts][kMaxRows][kLineBytes];
};

// The queue needs no "free" barriers. The loader announces tile n + 1 only after it has loaded
// tile n, for which every role must have finished tile n − 2.
constexpr int kQueuedTiles = 4;
static_assert(kSlots <= kMathGroups * (kQueuedTiles - 2));

struct Shared {
  Slot slots[kSlots];
  Tile tiles[kQueuedTiles];
  Barrier announced[kQueuedTiles];
  Barrier loaded[kSlots];  // the operands have arrived
  Barrier staged[kSlots];  // a math group's output is ready to store
  Barrier freed[kSlots];   // each math group is done with it

  __device__ void init(bool gathered) {
    for (Barrier& barrier : announced) barrier.init(1);
    for (Barrier& barrier : loaded) barrier.init(gathered ? 1 + kGatherThreads : 1);
    for (Barrier& barrier : staged) barrier.init(kGroupThreads);
    for (Barrier& barrier : freed) barrier.init(kMathGroups);
    cutlass::arch::fence_barrier_init();
  }
};
static_assert(sizeof(Shared) <= 227 * 1024);

__device__ __forceinline__ void wait(const Barrier& barrier, uint32_t parity) {
#ifdef PADDLE_MOE_BOUNDED_WAITS  // for kernel work: a wrong barrier traps instead of hanging
  for (int tries = 0; !barrier.try_wait(parity); ++tries) {
    if (tries > 1 << 20) __trap();
  }
#else
  barrier.wait(parity);
#endif
}

// A role's place in a ring of barriers.
template <int kSize>
struct Cursor {
  uint32_t count = 0;

  __device__ int index() const { return count % kSize; }
  __device__ uint32_t parity() const { return count / kSize % 2; }
};

using SlotCursor = Cursor<kSlots>;

// The slot that takes a math group's output, given the cursor after the tile's last step.
__device__ __forceinline__ int staging_slot(SlotCursor end, int group) {
  return SlotCursor{end.count - kMathGroups + group}.index();
}

// Calls f with each tile that this block is given.
template <class F>
__device__ __forceinline__ void for_each_tile(Shared& shared, F&& f) {
  for (Cursor<kQueuedTiles> queue;; ++queue.count) {
    wait(shared.announced[queue.index()], queue.parity());
    const Tile tile = shared.tiles[queue.index()];
    if (tile.expert < 0) return;
    f(tile);
  }
}

}  // namespace paddle_moe::sm90
