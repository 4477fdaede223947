// The consumers: a task's MMAs, and where their results go.
#pragma once

#include "kernels/decode/results.cuh"
#include "kernels/decode/sm90/mainloop.cuh"
#include "kernels/decode/sm90/publisher.cuh"
#include "kernels/decode/split_k.cuh"
#include "kernels/gemm/sm90/accumulators.cuh"

namespace paddle_moe::sm90::decode {

template <class Config>
__device__ __forceinline__ void sync_consumers() {
  cutlass::arch::NamedBarrier::sync(Config::kConsumerThreads, 1);
}

// The activations are transposed in `stage`, so that eight lanes write 128 values of a pair's row.
template <class Config>
__device__ __forceinline__ void activate(const ExpertsParams& p, const GemmParams& gemm,
                                         const QueuedTask& task, int consumer, uint8_t* stage,
                                         const Accumulators& acc) {
  using T = typename Config::Element;
  Line* lines = reinterpret_cast<Line*>(stage);
  const int consumer_lines = kConsumerBoxes / gemm.halves(),
            tile_lines = Config::kConsumers * consumer_lines;
  sync_consumers<Config>();
  store_to_shared<T>(gemm.activation, acc, task.rows,
                     lines + consumer * consumer_lines * p.batch_rows, p.batch_rows);
  sync_consumers<Config>();
  for (int line = threadIdx.x % kBlockLanes / 4; line < tile_lines; line += 2) {
    const int column = (task.tile * tile_lines + line) * kLine + threadIdx.x % 4 * kLaneValues;
    for (int first = 0; first < task.rows; first += Config::kConsumerThreads / kBlockLanes) {
      const int row = first + threadIdx.x / kBlockLanes;
      const int pair = row < task.rows ? task.pairs[row] : -1;
      const auto values = read_from_shared<T>(lines + line * p.batch_rows, row, threadIdx.x % 4);
      write_activations<Config::kQuantizesInput>(gemm, pair, column, values);
    }
  }
  cutlass::arch::fence_view_async_shared();  // TMA fills the stage next.
}

template <class T>
__device__ __forceinline__ void round_to(Accumulators& acc) {
#pragma unroll
  for (auto& of_box : acc) {
#pragma unroll
    for (float& sum : of_box) sum = float(T(sum));
  }
}

template <class Config>
__device__ __forceinline__ void run_consumer(const ExpertsParams& p, const Memory& memory,
                                             int consumer) {
  PipelineState pipeline{p.stages};
  Publisher publisher{memory.shared};
  int finished = 0;
  for_each_task(memory.shared, [&](const QueuedTask& task) MOE_INLINE {
    Accumulators acc;
    multiply<Config>(p, memory, task, consumer, pipeline, acc);
    const Stack& stack = p.stacks[task.stack];
    const GemmParams& gemm = stack.gemms[task.gemm].params;
    const int first_box = task.tile * Config::kBoxes + consumer * kConsumerBoxes,
              stage = pipeline.previous();
    scale_columns<Config>(gemm, task.expert, first_box, acc);
    if (uniform(gemm.bias.data && task.first_step == 0))
      add_bias<typename Config::Element>(gemm, task.expert, first_box, acc);
    if (uniform(task.gemm)) {
      release_stage(memory.shared, stage);
      if (p.is_batch_invariant) round_to<typename Config::Element>(acc);
      write_parts(p, task, first_box, acc);
      ++finished;
    } else if (uniform(task.end_step < p.partitions[task.stack].steps[0])) {
      release_stage(memory.shared, stage);
      write_split<Config::kConsumerThreads>(p, task, acc);
    } else {
      if (uniform(task.split > 0)) add_earlier_splits<Config::kConsumerThreads>(p, task, acc);
      activate<Config>(p, gemm, task, consumer, memory.stages + stage * p.stage_bytes, acc);
      publisher.request(stack.ready + task.counter, 1);
      release_stage(memory.shared, stage);
    }
  });
  publisher.request(&p.counters->finished, p.parts_are_zeroed ? 0 : finished);
}

}  // namespace paddle_moe::sm90::decode
