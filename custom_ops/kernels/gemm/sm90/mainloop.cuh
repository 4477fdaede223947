// A math group's walk along the depth of one tile.
#pragma once

#include "kernels/gemm/sm90/pipeline.cuh"
#include "kernels/gemm/sm90/wgmma.cuh"

namespace paddle_moe::sm90 {

using Sums = ProductSums[kProducts];

constexpr int kMathThreads = kMathGroups * kGroupThreads;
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

template <class T, bool kTransB, int kWidth>
__device__ __forceinline__ void multiply_at_width(const KernelParams& p, Shared& shared, int group,
                                                  SlotCursor cursor, Sums& sums) {
  const uint32_t slots = cute::cast_smem_ptr_to_uint(shared.slots);
  __builtin_assume(p.depth_steps >= kMathGroups);
#pragma unroll 1
  for (int step = 0; step < p.depth_steps; ++step, ++cursor.count) {
    wait(shared.loaded[cursor.index()], cursor.parity());
    multiply_step<T, kTransB, kWidth>(slots + cursor.index() * sizeof(Slot), group, step == 0,
                                      sums);
    // While this group waits, the other keeps the tensor cores busy.
    cute::warpgroup_wait<0>();
    if (step < p.depth_steps - kMathGroups + group) free_slot(shared, cursor.index());
    if (group == 1 && step == p.depth_steps - kMathGroups) allow_staging(0);
  }
}

// Picks the narrowest width that covers `rows`, by bisection.
template <class T, bool kTransB, int kLeast = kRowStep, int kMost = kMaxRows>
__device__ __forceinline__ void multiply_rows(const KernelParams& p, Shared& shared, int group,
                                              SlotCursor cursor, int rows, Sums& sums) {
  constexpr int kMiddle = (kLeast + kMost) / 2 / kRowStep * kRowStep;
  if constexpr (kLeast == kMost) {
    multiply_at_width<T, kTransB, kLeast>(p, shared, group, cursor, sums);
  } else if (rows <= kMiddle) {
    multiply_rows<T, kTransB, kLeast, kMiddle>(p, shared, group, cursor, rows, sums);
  } else {
    multiply_rows<T, kTransB, kMiddle + kRowStep, kMost>(p, shared, group, cursor, rows, sums);
  }
}

// Afterwards the group owns staging_slot(cursor, group), and has freed the tile's other slots.
template <class T, bool kTransB>
__device__ __forceinline__ void multiply(const KernelParams& p, Shared& shared, int group,
                                         SlotCursor& cursor, int rows, Sums& sums) {
  multiply_rows<T, kTransB>(p, shared, group, cursor, rows, sums);
  cursor.count += p.depth_steps;
  if (group == 0) {
    free_slot(shared, staging_slot(cursor, 1));
    await_staging(0);
    allow_staging(1);  // only now, so that group 1 cannot allow this group twice in a row
  } else {
    await_staging(1);
  }
  for (ProductSums& product : sums) {
    for (float& sum : product) cute::warpgroup_fence_operand(sum);
  }
}

}  // namespace paddle_moe::sm90
