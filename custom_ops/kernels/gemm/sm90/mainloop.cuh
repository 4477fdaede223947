// A math group's walk along the depth of one tile.
#pragma once

#include "kernels/gemm/sm90/pipeline.cuh"
#include "kernels/gemm/sm90/wgmma.cuh"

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

__device__ __forceinline__ void free_slot(Shared& shared, int slot) {
  if (threadIdx.x % kGroupThreads == 0) shared.freed[slot].arrive();
}

template <class T, bool kTransB, int kWidth>
__device__ __forceinline__ void multiply_step(uint32_t slot, int group, bool first, Sums& sums) {
  using Mma = Instruction<T, kWidth, kTransB ? gmma::Major::K : gmma::Major::MN>;
  // 16 of depth lie along a line if the operand is K-major, and across 16 lines if not.
  constexpr int kAlong = 32 / 16, kAcross = kLineBytes;
  const uint32_t weights = (slot + group * kProducts * kWeightBoxBytes) / 16;
  const uint32_t rows = (slot + kWeightBoxes * kWeightBoxBytes) / 16;
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < kLine / 16; ++k) {
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
      issue<Mma>(
          describe(weights + product * kWeightBoxBytes / 16 + k * (kTransB ? kAlong : kAcross)),
          describe(rows + k * kAlong), sums[product], k > 0 || !first,
          std::make_index_sequence<kWidth / 2>{});
    }
  }
  cute::warpgroup_commit_batch();
}

// Calls issue_step(the slot's address, step) for each step. If kStages, it keeps the group's
// staging slot, and end_tile() must follow.
template <bool kStages, class IssueStep>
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
    if (!kStages || step < steps - kMathGroups + group) free_slot(shared, cursor.index());
    if (kStages && group == 1 && step == steps - kMathGroups) allow_staging(0);
  }
}

// If kStages, the group then owns staging_slot(cursor, group), and has freed the tile's other
// slots.
template <bool kStages>
__device__ __forceinline__ void end_tile(Shared& shared, int group, SlotCursor& cursor, int steps,
                                         Sums& sums) {
  cursor.count += steps;
  if (kStages && group == 0) {
    free_slot(shared, staging_slot(cursor, 1));
    await_staging(0);
    allow_staging(1);  // only now, so that group 1 cannot allow this group twice in a row
  } else if (kStages) {
    await_staging(1);
  }
  for (ProductSums& product : sums) {
    for (float& sum : product) cute::warpgroup_fence_operand(sum);
  }
}

// Calls f with the least multiple of kStep that covers `rows`, as a constant found by bisection.
template <int kStep, int kLeast = kStep, int kMost = kMaxRows, class F>
__device__ __forceinline__ void with_width(int rows, F&& f) {
  constexpr int kMiddle = (kLeast + kMost) / 2 / kStep * kStep;
  if constexpr (kLeast == kMost) {
    f(std::integral_constant<int, kLeast>{});
  } else if (rows <= kMiddle) {
    with_width<kStep, kLeast, kMiddle>(rows, f);
  } else {
    with_width<kStep, kMiddle + kStep, kMost>(rows, f);
  }
}

template <class T, bool kTransB, bool kStages>
__device__ __forceinline__ void multiply(const KernelParams& p, Shared& shared, int group,
                                         SlotCursor& cursor, int rows, Sums& sums) {
  with_width<kRowStep>(rows, [&](auto width) {
    walk_depth<kStages>(shared, group, cursor, p.depth_steps, [&](uint32_t slot, int step) {
      multiply_step<T, kTransB, decltype(width)::value>(slot, group, step == 0, sums);
    });
  });
  end_tile<kStages>(shared, group, cursor, p.depth_steps, sums);
}

}  // namespace paddle_moe::sm90
