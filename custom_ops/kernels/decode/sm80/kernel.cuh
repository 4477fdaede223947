// The persistent decode kernel on sm80: the plan, both GEMMs of the routed and the shared experts,
// and the combine.
//
// Every block makes the same plan for itself, and then claims tasks from one queue (queue.h). Its
// warps are narrow, so their accumulators lie as those of Hopper's consumers do.
#pragma once

#include "kernels/decode/combine.cuh"
#include "kernels/decode/plan.cuh"
#include "kernels/decode/sm80/activations.cuh"
#include "kernels/decode/split_k.cuh"
#include "kernels/formats/dtypes.cuh"
#include "kernels/gemm/columns.cuh"
#include "kernels/gemm/sm80/mainloop.cuh"

namespace paddle_moe::sm80::decode {

struct alignas(16) Shared {
  QueuedTask tasks[2];  // They take turns as the current and the next.
  int routed_batches;
  int finished;  // tasks of the second GEMMs
};

using Memory = BlockMemory<Shared>;

template <class Format>
__device__ __forceinline__ WeightTile weights_of(const ExpertsParams& p, const Task& task) {
  const GemmParams& gemm = p.stacks[task.stack].gemms[task.gemm].params;
  return {gemm.w,
          gemm.shape(),
          task.expert,
          task.tile,
          task.first_step * Format::kStepK,
          min(task.end_step * Format::kStepK, gemm.shape_k)};
}

template <class Format>
__device__ __forceinline__ void start_weights(const ExpertsParams& p, const Pipeline& pipeline,
                                              const Task& task) {
  if (task.stack == kStacks) return;
  typename Format::WeightCopy weights(weights_of<Format>(p, task));
  pipeline.fill_weights(weights);
}

// This comes after start_weights(). Thread 0 returns the number of the block's next task.
template <class Format>
__device__ __forceinline__ int multiply_task(const ExpertsParams& p, const Memory& memory,
                                             const Pipeline& pipeline, QueuedTask& task,
                                             Accumulators& acc) {
  const Stack& stack = p.stacks[task.stack];
  if (threadIdx.x < 32) find_pairs(p, memory, task, task);
  if (threadIdx.x == 32 && task.gemm) await_count(stack.ready + task.counter, task.awaited);
  __syncthreads();
  WeightTile rest = weights_of<Format>(p, task);
  const RowCopy<Format, kMostBatchRows> rows(
      stack.gemms[task.gemm].params, rest.first_k, rest.end_k,
      [&](int row) { return row < task.rows ? task.sources[row] : -1; });
  rest.first_k += (p.stages - 1) * Format::kStepK;
  Copies<typename Format::WeightCopy, RowCopy<Format, kMostBatchRows>> copies{
      typename Format::WeightCopy(rest), rows, task.end_step - task.first_step};
  pipeline.fill_rows(copies.rows);

  int claimed;
  const auto multiply_rows = [&](auto most) {
    constexpr int kGroups = decltype(most)::value / 8;
    claimed = multiply<Format, Narrow, kGroups>(pipeline, copies, &p.counters->claimed, acc);
  };
  if (task.rows <= 8) {
    multiply_rows(std::integral_constant<int, 8>{});
  } else {
    with_mma_n<kBatchRowStep, kBatchRowStep, kMostRows<Format, Narrow>>(task.rows, multiply_rows);
  }
  return claimed;
}

// Returns the counter that must announce the results, if they are activations.
template <class Format>
__device__ __forceinline__ int32_t* finish_task(const ExpertsParams& p, const Memory& memory,
                                                const QueuedTask& task, Accumulators& acc) {
  const Stack& stack = p.stacks[task.stack];
  const GemmParams& gemm = stack.gemms[task.gemm].params;
  const int first_box = task.tile * kBoxes + Narrow::first_box();
  scale_columns<Format>(gemm, task.expert, first_box, acc);
  if (gemm.bias.data && task.first_step == 0)
    add_bias<typename Format::Element>(gemm, task.expert, first_box, acc);
  if (task.gemm) {
    write_parts(p, task, first_box, acc);
    return nullptr;
  }
  if (task.end_step < p.partitions[task.stack].steps[0]) {
    write_split<kThreads>(p, task, acc);
    return nullptr;
  }
  if (task.split > 0) add_earlier_splits<kThreads>(p, task, acc);
  activate<Format>(gemm, task, acc,
                   *reinterpret_cast<Band*>(memory.stages + (p.stages - 1) * p.stage_bytes));
  return stack.ready + task.counter;
}

// A block starts the next task's weights before its epilogue, so that the memory does not rest. In
// a short call it starts them afterwards, since they would delay the fence that others wait for.
template <class Format>
__global__ __launch_bounds__(kThreads, kMostBlocksPerSm<Format, Narrow>) void experts_kernel(
    const __grid_constant__ ExpertsParams p, const bool is_short) {
  static_assert(sizeof(Band) <= stage_bytes<Format>(kBatchRowStep));
  extern __shared__ __align__(kLineBytes) uint8_t bytes[];
  const Memory memory(p, bytes);
  const Pipeline pipeline{shared_address(bytes), p.stages, p.stage_bytes};
  Shared& shared = memory.shared;
  const bool announces = threadIdx.x == kThreads - 1;
  int* counts = reinterpret_cast<int*>(memory.stages);
  for (int e = threadIdx.x; !has_few_pairs(p) && e < p.experts; e += kThreads) counts[e] = 0;
  if (announces) shared.finished = 0;
  await_earlier_kernels();

  const int first = threadIdx.x == 0 ? take_number(&p.counters->claimed) : 0;
  if (!has_few_pairs(p)) {
    __syncthreads();
    plan_pairs<kThreads>(p, memory, counts);
    __syncthreads();
  } else if (threadIdx.x < 32) {
    plan_few_pairs(p, memory);
  }
  if (threadIdx.x == 0) static_cast<Task&>(shared.tasks[0]) = memory.queue(p).task(first);
  __syncthreads();
  start_weights<Format>(p, pipeline, shared.tasks[0]);
  for (int turn = 0; shared.tasks[turn].stack < kStacks; turn ^= 1) {
    QueuedTask& task = shared.tasks[turn];
    Task& next = shared.tasks[turn ^ 1];
    Accumulators acc = {};
    const int claimed = multiply_task<Format>(p, memory, pipeline, task, acc);
    if (threadIdx.x == 0) next = memory.queue(p).task(claimed);
    pipeline.drain();
    if (!is_short) start_weights<Format>(p, pipeline, next);
    int32_t* ready = finish_task<Format>(p, memory, task, acc);
    if (ready) __syncthreads();
    if (announces && ready) announce(ready, 1);
    if (is_short) start_weights<Format>(p, pipeline, next);
    if (announces) shared.finished += task.gemm;
  }
  if (!p.parts_are_zeroed) {
    __syncthreads();
    if (announces && shared.finished > 0) announce(&p.counters->finished, shared.finished);
  }
  combine<typename Format::Element, 16 / kMostBlocksPerSm<Format, Narrow>>(p, memory);
}

template <class Format>
Status launch_both(Launches& launches, const Gpu& gpu) {
  if (const Status status = launch_prepare(launches.prepare, gpu); !status.ok()) return status;
  ExpertsParams& p = launches.experts;
  const int after_stages = Memory::bytes_after_stages(p);
  p.stage_bytes = stage_bytes<Format>(p.batch_rows);
  const auto [blocks, stages] =
      Residency::of(launches.blocks_per_sm, usable_shared_bytes(gpu), p.stage_bytes, after_stages);
  // A task's first step waits for the weights of all stages.
  p.stages = launches.is_short ? lesser(stages, 3) : stages;
  const Grid grid{dim3(blocks * gpu.sm_count), kThreads,
                  size_t(p.stages) * p.stage_bytes + after_stages};
  return launch("sm80 decode", experts_kernel<Format>, grid, gpu, p, launches.is_short);
}

template <class Format>
Status run(const DecodeParams& params, const Gpu& gpu) {
  Launches launches(params, gpu, Backend::kSm80);
  return with_half_type_for<Format>(params.x.dtype, [&](auto type) {
    return launch_both<NarrowFormat<decltype(type), Format>>(launches, gpu);
  });
}

}  // namespace paddle_moe::sm80::decode
