// A math group's walk along the depth of one tile.
#pragma once

#include "kernels/gemm/sm90/pipeline.cuh"
#include "kernels/gemm/sm90/step_math.cuh"

namespace paddle_moe::sm90 {

using Sums = ProductSums[kProducts];

static_assert(kMathGroups == 2, "the hand-over of staging slots is written for two groups");

// A group may write to its staging slot once the other has finished reading it.
__device__ __forceinline__ void allow_staging(uint32_t group) {
  cutlass::arch::NamedBarrier::arrive(kMathThreads, group);
}

__device__ __forceinline__ void await_staging(uint32_t group) {
  cutlass::arch::NamedBarrier::sync(kMathThreads, group);
}

// A group's wgmma end together, so one thread can speak for all, unless each reads weights itself.
template <Format kFormat>
__device__ __forceinline__ void free_slot(Shared& shared, int slot) {
  if constexpr (!uses_weight_map(kFormat)) {
    shared.freed[slot].arrive();
  } else if (threadIdx.x % kGroupThreads == 0) {
    arrive_for(shared.freed[slot], kGroupThreads);
  }
}

// Calls issue_step(the slot's address, step) for each step. If kStages, it keeps the group's
// staging slot, and end_tile() must follow.
template <bool kStages, Format kFormat = Format::kUnquantized, class IssueStep>
__device__ __forceinline__ void walk_depth(Shared& shared, int group, SlotCursor cursor, int steps,
                                           IssueStep&& issue_step) {
  const uint32_t slots = cute::cast_smem_ptr_to_uint(shared.slots);
  __builtin_assume(steps >= kMathGroups);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ++cursor.count) {
    wait(shared.loaded[cursor.index()], cursor.parity());
    issue_step(slots + cursor.index() * sizeof(Slot), step);
    // While this group waits, the other keeps the tensor cores busy.
    cute::warpgroup_wait<0>();
    if (!kStages || step < steps - kMathGroups + group) free_slot<kFormat>(shared, cursor.index());
    if (kStages && group == 1 && step == steps - kMathGroups) allow_staging(0);
  }
}

// If kStages, the group then owns staging_slot(cursor, group), and has freed the tile's other
// slots.
template <bool kStages, Format kFormat = Format::kUnquantized, int kSums>
__device__ __forceinline__ void end_tile(Shared& shared, int group, SlotCursor& cursor, int steps,
                                         float (&sums)[kProducts][kSums]) {
  cursor.count += steps;
  if (kStages && group == 0) {
    free_slot<kFormat>(shared, staging_slot(cursor, 1));
    await_staging(0);
    allow_staging(1);  // only now, so that group 1 cannot allow this group twice in a row
  } else if (kStages) {
    await_staging(1);
  }
  for (auto& product : sums) fence_sums(product);
}

template <class T, bool kTransB, bool kStages, Format kFormat = Format::kUnquantized, int kSums>
__device__ __forceinline__ void multiply(const KernelParams& p, Shared& shared, int group,
                                         SlotCursor& cursor, int rows,
                                         float (&sums)[kProducts][kSums]) {
  with_width<kRowStep, kRowStep, 2 * kSums>(rows, [&](auto width) {
    using Math = StepMath<T, kFormat, decltype(width)::value, kWeightBoxes, 1, kTransB>;
    Math::begin(sums);
    walk_depth<kStages, kFormat>(
        shared, group, cursor, p.depth_steps, [&](uint32_t slot, int step) {
          constexpr uint32_t kRows = offsetof(Slot, rows), kScales = offsetof(Slot, scales);
          const Step operands{slot, slot + kRows, 0, slot + kScales};
          Math::issue_step(operands, group, step == 0, step == p.depth_steps - 1, sums);
        });
  });
  end_tile<kStages, kFormat>(shared, group, cursor, p.depth_steps, sums);
}

}  // namespace paddle_moe::sm90
