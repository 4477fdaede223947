// The roles that move data. Weights depend on nothing, so the producer runs ahead while the
// gatherers wait for a second GEMM's input.
#pragma once

#include "kernels/decode/plan.cuh"
#include "kernels/decode/sm90/publisher.cuh"

namespace paddle_moe::sm90::decode {

__device__ __forceinline__ int claim(const ExpertsParams& p) {
  return threadIdx.x % 32 == 0 ? atomicAdd(&p.counters->claimed, 1) : 0;
}

// A block whose first task is in the second GEMM leaves the memory's bandwidth to the first GEMM,
// until some block claims its next task. Its weights then arrive while the activations are made.
__device__ __forceinline__ void yield_to_first_gemms(const ExpertsParams& p, const Task& task) {
  const volatile int32_t* claimed = &p.counters->claimed;
  const volatile int32_t* ready = p.stacks[task.stack].ready + task.counter;
  for (WaitLimit limit; uniform(*claimed <= gridDim.x && *ready < task.awaited);) limit.spend();
}

// This is one warp. Lane 0 comes with the block's first claim.
template <class Config>
__device__ __forceinline__ void run_producer(const ExpertsParams& p, const Memory& memory,
                                             int claimed) {
  Shared& shared = memory.shared;
  const Queue queue = memory.queue(p);
  PipelineState pipeline{p.stages};
  for (FixedPipelineState<kQueuedTasks> cursor;; ++cursor.count, claimed = claim(p)) {
    const Task task = queue.task(uniform(claimed));
    const auto announce = [&] {
      if (threadIdx.x % 32 == 0) static_cast<Task&>(shared.tasks[cursor.index()]) = task;
      __syncwarp();
      shared.announced[cursor.index()].arrive();
    };
    if (uniform(task.stack) == kStacks) return announce();

    const Gemm& gemm = p.stacks[uniform(task.stack)].gemms[uniform(task.gemm)];
    const typename Config::Format::template WeightCopy<Config::kBoxes, Config::kLines> weights(
        WeightTile{gemm.weights, gemm.params.w, gemm.params.shape(), uniform(task.expert),
                   uniform(task.tile)});
    const int begin = uniform(task.first_step), end = uniform(task.end_step);
    const int window = p.windows[uniform(task.gemm)];
    if (cursor.count == 0 && uniform(task.gemm)) yield_to_first_gemms(p, task);
#pragma unroll 1
    for (int step = begin; step < end; ++step, pipeline.advance()) {
      // More weights in flight than the memory's latency needs would only delay everything else.
      const int behind = pipeline.index - window;
      wait(shared.full[behind < 0 ? behind + p.stages : behind], pipeline.parity ^ (behind < 0));
      wait(shared.empty[pipeline.index], pipeline.parity ^ 1);
      uint8_t* stage = memory.stages + pipeline.index * p.stage_bytes;
      if (cute::elect_one_sync()) {
        weights.load(step * Config::kLines, stage, stage + Config::kScalesAt,
                     shared.full[pipeline.index], 0, kEvictFirst);
      }
      __syncwarp();
      if (step == begin) {
        find_pairs(p, memory, task, shared.tasks[cursor.index()]);
        announce();
      }
    }
  }
}

// Eight threads copy a line. Unused rows keep stale values, whose results are never stored.
template <class Config>
__device__ __forceinline__ void run_gatherer(const ExpertsParams& p, const Memory& memory,
                                             int thread) {
  static_assert(Config::kGatherThreads == 64 && kMostBatchRows <= Config::kGatherThreads);

  Shared& shared = memory.shared;
  const int chunk = thread % 8, first_row = thread / 8;
  PipelineState pipeline{p.stages};
  for_each_task(shared, [&](const QueuedTask& task) {
    const Stack& stack = p.stacks[task.stack];
    const GemmParams& gemm = stack.gemms[task.gemm].params;
    const int rows = task.rows, end_step = task.end_step;
    const int row_bytes = kLineBytes / Config::Format::kLineK * gemm.shape_k;
    const char* x = static_cast<const char*>(gemm.x.data);
    // They stay in registers, or every copy of every step would wait for shared memory.
    int sources[kMostBatchRows / 8];
#pragma unroll
    for (int i = 0; i < kMostBatchRows / 8; ++i) sources[i] = task.sources[first_row + 8 * i];
    if (task.gemm) await_count(stack.ready + task.counter, task.awaited);
#pragma unroll 1
    for (int step = task.first_step; step < end_step; ++step, pipeline.advance()) {
      uint8_t* stage = memory.stages + pipeline.index * p.stage_bytes;
      const uint32_t target = shared_address(stage) + Config::kRowsAt + 16 * (chunk ^ first_row);
      wait(shared.empty[pipeline.index], pipeline.parity ^ 1);
#pragma unroll
      for (int i = 0; i < kMostBatchRows / 8; ++i) {
        const int row = first_row + 8 * i;
        if (row >= rows) break;
#pragma unroll
        for (int line = 0; line < Config::kLines; ++line) {
          const int offset = (step * Config::kLines + line) * kLineBytes + 16 * chunk;
          const bool inside = offset < row_bytes;
          copy_chunk(target + line * Config::line_bytes(p) + row * kLineBytes,
                     x + (inside ? offset : 0), sources[i], row_bytes, inside ? 16 : 0);
        }
      }
      if constexpr (Config::kQuantizesInput) {
        if (thread < rows) {
          Config::Format::gather_row_scale(gemm.x_scales, gemm.shape_k, task.sources[thread], step,
                                           stage + Config::kScalesAt, thread);
        }
      }
      arrive_after_copies(shared.gathered[pipeline.index]);
    }
  });
}

}  // namespace paddle_moe::sm90::decode
