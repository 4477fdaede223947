// The one persistent, warp-specialised GEMM kernel of the Hopper back end.
//
// It swaps A and B: weights lie on wgmma's M side and rows on its N side, whose size each tile
// picks. So an expert is padded to 16 rows rather than to 128.
//
//   warps 0-7    two consumers   multiply as the Format says, and finish as the Epilogue says
//   warp 8       the producer    claims tiles and loads by TMA, as the Producer policy says
//   warp 9       the storer      stores the consumers' output by TMA
//   warp 10      the watcher     learns when the launch before has ended
//   warps 12-15  the gatherers   copy rows by their tokens with cp.async, as that policy says
//
// Two gatherer warps would be too few: beside running wgmma, a warp issues only one copy in about
// 55 cycles. One assert or printf in here makes ptxas serialise every wgmma.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/formats/dtypes.cuh"
#include "kernels/gemm/backends.h"
#include "kernels/gemm/sm90/activation_epilogue.cuh"
#include "kernels/gemm/sm90/quantizing_epilogue.cuh"

namespace paddle_moe::sm90 {

template <class Config, class Producer, class Epilogue>
__device__ __forceinline__ void run_producer(Pipeline<Config>& pipeline, const Producer& producer,
                                             const Epilogue& epilogue) {
  Scheduler scheduler;
  int number = blockIdx.x;
  typename Pipeline<Config>::QueueCursor queue;
  const auto claim = [&] {
    if (threadIdx.x % 32 != 0 || !producer.tile_counter()) return;
    const int rank = pipeline.is_clustered() ? rank_in_cluster() : 0;
    if (rank == 0) number = atomicAdd(producer.tile_counter(), 1 + pipeline.is_clustered());
    if (pipeline.is_clustered())
      number = pipeline.claims[queue.index()].broadcast(number, queue.parity()) + rank;
  };
  for (;; ++queue.count) {
    const typename Config::Work tile = producer.find(scheduler, number);
    if (Producer::kClaimsEarly && tile.expert >= 0) claim();
    if (cute::elect_one_sync()) {
      if (tile.expert >= 0) producer.await_inputs(tile, pipeline.earlier_ended);
      pipeline.tiles[queue.index()] = tile;
      pipeline.announced[queue.index()].arrive();
      auto cursor = pipeline.producer_cursor;
      if (tile.expert >= 0) producer.load(tile, pipeline, cursor);
#pragma unroll 1
      for (int step = 0; step < epilogue.steps(tile); ++step, ++cursor.count)
        epilogue.load(tile, step, pipeline.await_empty(cursor), pipeline.full[cursor.index()]);
      pipeline.producer_cursor = cursor;
    }
    __syncwarp();
    if (tile.expert < 0) break;
    if (!Producer::kClaimsEarly) claim();
    number = uniform(number) + gridDim.x;
  }
  // The block must stay until the other one's last releases have reached it.
  for (int i = 0; pipeline.is_clustered() && i < Config::kStages; ++i)
    pipeline.await_empty({pipeline.producer_cursor.count + i});
}

template <class Config, class Producer, class Epilogue>
__device__ __forceinline__ void run_gatherer(Pipeline<Config>& pipeline, const Producer& producer,
                                             const Epilogue& epilogue, int thread) {
  typename Config::Cursor cursor;
  for (typename Pipeline<Config>::QueueCursor queue;;) {
    const typename Config::Work tile = pipeline.next_tile(queue);
    if (tile.expert < 0) return;
    producer.gather(tile, pipeline, cursor, thread);
#pragma unroll 1
    for (int step = 0; step < epilogue.steps(tile); ++step, ++cursor.count) {
      epilogue.gather(tile, step, pipeline.await_empty(cursor), thread);
      arrive_after_copies(pipeline.full[cursor.index()]);
    }
  }
}

template <class Config, class Producer, class Epilogue>
__device__ __forceinline__ void run_storer(Pipeline<Config>& pipeline, const Producer& producer,
                                           const Epilogue& epilogue) {
  Storer<Config> storer{pipeline};
  for (typename Pipeline<Config>::QueueCursor queue;;) {
    const typename Config::Work tile = pipeline.next_tile(queue);
    if (tile.expert < 0) return;
    storer.cursor.pass_tile(producer.steps(tile), producer.skips(tile));
    epilogue.store(tile, storer);
  }
}

// A consumer's walk along K.
template <class Format, class Config, bool kKeepsOutputStage>
struct Mainloop {
  using Stage = typename Config::Stage;
  using Cursor = typename Config::Cursor;
  static constexpr int kConsumers = Config::kConsumers;
  static constexpr bool kEachThreadReads = Format::kDequantizes || Format::kQuantizesInput;

  Pipeline<Config>& pipeline;
  int consumer, steps, shape_k, first_scale;
  bool skips;
  Variant variant;

  template <class Mma, class Accumulators>
  __device__ __forceinline__ void run(Cursor cursor, Accumulators& acc) const {
    Mma::begin(acc);
    __builtin_assume(steps >= kConsumers);
#pragma unroll 1
    for (int step = 0; step < steps; cursor.pass_step(step++, skips)) {
      pipeline.await_full(cursor);
      pipeline.await_turn(consumer);
      Mma::issue_step(operands(step, cursor), consumer, acc);
      pipeline.end_turn(consumer);
      cute::warpgroup_wait<0>();  // Meanwhile the other consumer keeps the tensor cores busy.
      leave(steps - 1 - step, cursor);
    }
  }

  // Here a consumer scales each result before its next wgmma, which leaves it no time to spare. So
  // it attends to the barriers while its wgmma run.
  template <class Accumulators>
  __device__ __forceinline__ void run_rows_on_m(Cursor cursor, Accumulators& acc,
                                                bool folds) const {
    using Mma = typename Format::RowsOnM;
    static_assert(kKeepsOutputStage, "or the last step would have to be left too");
    Mma::begin(acc);
    __builtin_assume(steps >= kConsumers);
    bool is_full = false;
    // It counts down, because CUDA 12 would read `steps` from the parameters in every step.
#pragma unroll 1
    for (int step = 0, left = steps; left > 0; ++step, --left, ++cursor.count) {
      if (!is_full) pipeline.await_full(cursor);
      Mma::issue_step(operands(step, cursor), consumer, acc, [&](bool is_first_half) {
        if (!is_first_half) {
          is_full = pipeline.is_full({cursor.count + 1});
        } else if (step > 0) {
          leave(left, {cursor.count - 1});
        }
      });
      if (folds) Mma::issue_folded(operands(step, cursor), consumer, acc);
    }
  }

  // If it keeps one, the consumer then owns its output stage, and has released all others.
  template <class Accumulators>
  __device__ __forceinline__ void end(Cursor& cursor, Accumulators& acc) const {
    cursor.pass_tile(steps, skips);
    if (kKeepsOutputStage && consumer == 0) {
      pipeline.template release<kEachThreadReads>(pipeline.output_stage(cursor, 1));
      pipeline.await_output(0);
      pipeline.allow_output(1);  // Any earlier, and consumer 1 could allow this one twice in a row.
    } else if (kKeepsOutputStage) {
      pipeline.await_output(1);
    }
    for (auto& of_box : acc) fence_accumulators(of_box);
  }

 private:
  __device__ __forceinline__ Step operands(int step, Cursor cursor) const {
    const uint32_t stage = shared_address(pipeline.stages) + cursor.index() * sizeof(Stage);
    const uint32_t rows = stage + Stage::kRowsAt, scales = stage + Stage::kScalesAt;
    const int k_left = shape_k - step * Format::kLineK;
    return {stage, rows, 0, scales, step == 0, step == steps - 1, k_left, first_scale, variant};
  }

  // The consumer has read a stage for the last time. `later` steps of the tile follow that one.
  __device__ __forceinline__ void leave(int later, Cursor cursor) const {
    if (!kKeepsOutputStage || later >= kConsumers - consumer)
      pipeline.template release<kEachThreadReads>(cursor.index());
    if (kKeepsOutputStage && consumer == 1 && later == kConsumers - 1) pipeline.allow_output(0);
  }
};

// The most rows that a tile has on the N side. With more, they lie on M.
template <class Format>
constexpr int most_swapped_rows() {
  if constexpr (Format::kQuantizesInput) return Format::kMostSwappedRows;
  return Format::kMostRows;
}

template <class Format, class Config, class Producer, class Epilogue>
__device__ __forceinline__ void run_consumer(Pipeline<Config>& pipeline, const Producer& producer,
                                             const Epilogue& epilogue, int consumer) {
  constexpr int kMostN = most_swapped_rows<Format>();
  typename Config::Cursor cursor;
  float acc[kConsumerBoxes][kMostN / 2] = {};
  Variant variant;
  if constexpr (Format::kDequantizes) variant = producer.p.gemm.w.variant;
  if (consumer == 1) pipeline.end_turn(1);
  for (typename Pipeline<Config>::QueueCursor queue;;) {
    const typename Config::Work& tile = pipeline.next_tile(queue);
    if (tile.expert < 0) break;
    const Mainloop<Format, Config, Epilogue::kUsesLastStages> mainloop{
        pipeline,
        consumer,
        producer.steps(tile),
        producer.shape_k(tile),
        producer.first_scale(tile),
        Epilogue::kUsesLastStages && producer.skips(tile),
        variant};
    if constexpr (kMostN < Config::kRows) {
      if (tile.rows > kMostN) {
        typename Format::RowsOnM::Accumulators both;
        mainloop.run_rows_on_m(cursor, both, uniform(tile.rows) > Config::kRows);
        mainloop.end(cursor, both.on_m);
        epilogue.finish_rows_on_m(tile, pipeline, cursor, consumer, both);
        continue;
      }
    }
    with_mma_n<Config::kRowStep, Config::kRowStep, kMostN>(tile.rows, [&](auto n) {
      using Mma = typename Format::template Mma<decltype(n)::value, Config::kBoxes, 1>;
      mainloop.template run<Mma>(cursor, acc);
    });
    mainloop.end(cursor, acc);
    epilogue.finish(tile, pipeline, cursor, consumer, acc);
  }
  if (consumer == 0) pipeline.await_turn(0);  // This takes the last arrival off the barrier.
}

template <class Format, class Config, class Epilogue, class Producer>
__global__ __launch_bounds__(Config::kThreads, 1) void gemm_kernel(const __grid_constant__
                                                                   typename Epilogue::Params p) {
  constexpr int kConsumerWarps = Config::kConsumerThreads / 32;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& pipeline = *reinterpret_cast<Pipeline<Config>*>(memory);
  const Producer producer{p};
  const Epilogue epilogue(p);
  const bool gathers = producer.gathers() || epilogue.gathers();
  if (threadIdx.x == 0) {
    producer.prefetch_descriptors();
    pipeline.init(Format::kArrivals + gathers * Config::kGatherThreads, Epilogue::kOutputThreads);
  }
  const int warp = uniform(threadIdx.x / 32);
  __syncthreads();
  if (pipeline.is_clustered()) cute::cluster_arrive_relaxed(), cute::cluster_wait();
  prefetch(producer.prefetched());
  if (!producer.starts_early()) await_earlier_kernels();

  if (warp < kConsumerWarps) {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    return run_consumer<Format>(pipeline, producer, epilogue, warp / 4);
  }
  cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
  if (warp == kConsumerWarps) {
    run_producer(pipeline, producer, epilogue);
  } else if (warp == kConsumerWarps + 1) {
    run_storer(pipeline, producer, epilogue);
  } else if (warp == kConsumerWarps + 2) {
    await_earlier_kernels();
    if (threadIdx.x % 32 == 0) pipeline.earlier_ended.arrive();
  } else if (warp >= kConsumerWarps + 4 && gathers) {
    run_gatherer(pipeline, producer, epilogue, threadIdx.x % Config::kGatherThreads);
  }
}

// `call` is what the Epilogue's parameters are made from.
template <class Format, template <class, class> class EpilogueOf, class Config = TileConfig<Format>,
          class Producer = GroupedProducer<Format, Config>, class Call>
Status launch_gemm(const char* name, const Call& call, const Gpu& gpu) {
  using Epilogue = EpilogueOf<Format, Config>;
  static_assert(sizeof(Pipeline<Config>) <= kHopperSharedBytes);
  typename Epilogue::Params p{};
  if (const Status status = Epilogue::describe(&p, call); !status.ok()) return status;
  const int cluster = p.tiling.sharing == Sharing::kNone ? 0 : 2;
  const int sms = cluster ? gpu.sm_count / cluster * cluster : gpu.sm_count;
  const Grid grid{dim3(std::min<int64_t>(Producer::most_tiles(p), sms)), Config::kThreads,
                  sizeof(Pipeline<Config>), cluster};
  return launch(name, gemm_kernel<Format, Config, Epilogue, Producer>, grid, gpu, p);
}

template <class Format>
Status run_gemm(const GemmParams& params, const Gpu& gpu) {
  return with_half_type_for<Format>(params.out.dtype, [&](auto type) {
    using OnHopper = HopperFormat<decltype(type), Format>;
    if constexpr (Format::kQuantizesInput) {
      return launch_gemm<OnHopper, QuantizingEpilogue>("Hopper grouped GEMM", params, gpu);
    } else {
      return launch_gemm<OnHopper, ActivationEpilogue>("Hopper grouped GEMM", params, gpu);
    }
  });
}

}  // namespace paddle_moe::sm90
