// A math group's walk along the depth of one tile.
#pragma once

#include "kernels/gemm/sm90/pipeline.cuh"
#include "kernels/gemm/sm90/step_math.cuh"

namespace paddle_moe::sm90 {

using Accumulators = MmaAccumulators[kConsumerBoxes];

static_assert(kConsumers == 2, "the hand-over of staging slots is written for two groups");

// A group may write to its staging slot once the other has finished reading it.
__device__ __forceinline__ void allow_output(uint32_t group) {
  cutlass::arch::NamedBarrier::arrive(kConsumerThreads, group);
}

__device__ __forceinline__ void await_output(uint32_t group) {
  cutlass::arch::NamedBarrier::sync(kConsumerThreads, group);
}

// A group's wgmma end together, so one thread can speak for all, unless each reads weights itself.
template <Format kFormat>
__device__ __forceinline__ void release_stage(Shared& shared, int stage) {
  if constexpr (!uses_weight_map(kFormat)) {
    shared.empty[stage].arrive();
  } else if (threadIdx.x % kGroupThreads == 0) {
    arrive_for(shared.empty[stage], kGroupThreads);
  }
}

// Calls issue_step(the slot's address, step) for each step. If kStages, it keeps the group's
// staging slot, and end_tile() must follow.
template <bool kHoldsStage, Format kFormat = Format::kUnquantized, class IssueStep>
__device__ __forceinline__ void mainloop(Shared& shared, int group, StageCursor cursor, int steps,
                                         IssueStep&& issue_step) {
  const uint32_t stages = cute::cast_smem_ptr_to_uint(shared.stages);
  __builtin_assume(steps >= kConsumers);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ++cursor.count) {
    wait(shared.full[cursor.index()], cursor.parity());
    issue_step(stages + cursor.index() * sizeof(Stage), step);
    // While this group waits, the other keeps the tensor cores busy.
    cute::warpgroup_wait<0>();
    if (!kHoldsStage || step < steps - kConsumers + group)
      release_stage<kFormat>(shared, cursor.index());
    if (kHoldsStage && group == 1 && step == steps - kConsumers) allow_output(0);
  }
}

// If kStages, the group then owns staging_slot(cursor, group), and has freed the tile's other
// slots.
template <bool kHoldsStage, Format kFormat = Format::kUnquantized, int kAcc>
__device__ __forceinline__ void end_tile(Shared& shared, int group, StageCursor& cursor, int steps,
                                         float (&acc)[kConsumerBoxes][kAcc]) {
  cursor.count += steps;
  if (kHoldsStage && group == 0) {
    release_stage<kFormat>(shared, output_stage(cursor, 1));
    await_output(0);
    allow_output(1);  // only now, so that group 1 cannot allow this group twice in a row
  } else if (kHoldsStage) {
    await_output(1);
  }
  for (auto& product : acc) fence_accumulators(product);
}

template <class T, bool kTransB, bool kHoldsStage, Format kFormat = Format::kUnquantized, int kAcc>
__device__ __forceinline__ void multiply(const KernelParams& p, Shared& shared, int group,
                                         StageCursor& cursor, int rows,
                                         float (&acc)[kConsumerBoxes][kAcc]) {
  with_mma_n<kRowStep, kRowStep, 2 * kAcc>(rows, [&](auto width) {
    using Math = StepMath<T, kFormat, decltype(width)::value, kWeightBoxes, 1, kTransB>;
    Math::begin(acc);
    mainloop<kHoldsStage, kFormat>(shared, group, cursor, p.k_steps, [&](uint32_t stage, int step) {
      constexpr uint32_t kRows = offsetof(Stage, rows), kScales = offsetof(Stage, scales);
      const Step operands{stage, stage + kRows, 0, stage + kScales};
      Math::issue_step(operands, group, step == 0, step == p.k_steps - 1, acc);
    });
  });
  end_tile<kHoldsStage, kFormat>(shared, group, cursor, p.k_steps, acc);
}

}  // namespace paddle_moe::sm90
