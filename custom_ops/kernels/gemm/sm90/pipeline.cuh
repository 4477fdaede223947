// A GEMM kernel's configuration, its shared memory, and the barriers by which its roles hand that
// memory to each other.
#pragma once

#include "kernels/formats/sm90.cuh"
#include "kernels/gemm/tiling.h"

namespace paddle_moe::sm90 {

// A role's position in the pipeline.
//
// The stage that holds the second consumer's output takes so long to store that the next tile would
// wait for it. So a tile may skip that stage once, and all roles must then do the same.
template <int kStages, bool kMaySkip>
struct StageCursor {
  static constexpr int kStepsBeforeSkip = kStages - 1;
  static constexpr int kLeastStepsToSkip = kStepsBeforeSkip + 2;  // The last two stay adjacent.
  static constexpr int kFlipsAt = 32 - kStages;

  // The top bits flip the parities of the stages that have been skipped an odd number of times.
  uint32_t count = 0;

  __device__ int index() const { return count % kStages; }
  __device__ uint32_t parity() const {
    return (count / kStages ^ (kMaySkip ? count >> (kFlipsAt + index()) : 0)) % 2;
  }

  __device__ void pass_step(int step, bool skips) {
    ++count;
    if (kMaySkip && skips && step == kStepsBeforeSkip - 1) count = (count ^ flip(count)) + 1;
  }

  __device__ void pass_tile(int steps, bool skips) {
    if (kMaySkip && skips) count = (count ^ flip(count + kStepsBeforeSkip)) + 1;
    count += steps;
  }

 private:
  __device__ static uint32_t flip(uint32_t position) {
    return 1u << (kFlipsAt + position % kStages);
  }
};

// A tile is kBoxes boxes of weights by up to kRows rows. `Work` is Tile, or Tile with more to it.
template <class Format, int kRowStep_ = kMmaNStep, class Work_ = Tile>
struct TileConfig {
  using Work = Work_;
  static constexpr int kConsumers = 2;  // warpgroups
  static constexpr int kBoxes = kConsumers * kConsumerBoxes;
  static constexpr int kRows = Format::kMostRows, kRowStep = kRowStep_;
  static constexpr int kFoldedRows = Format::kQuantizesInput ? kMmaNStep : 0;  // see Tiling
  static constexpr int kRowBox = 32;  // the rows of one TMA store, and the fewest of a load
  static constexpr int kStages = Format::kDequantizes ? 5 : 4;  // as many as fit
  // In a plain format, a consumer's step is one batch of wgmma and nothing else.
  static constexpr bool kIsPlain = !Format::kDequantizes && !Format::kQuantizesInput;
  // A weight's gradient waits within its step, so turns would leave the tensor cores idle.
  static constexpr bool kTakesTurns = kIsPlain && std::is_same_v<Work, Tile>;
  // Only the grouped GEMM runs in clusters, and only where TMA brings plain boxes of weights.
  static constexpr bool kMayCluster = std::is_same_v<Work, Tile> && !Format::kDequantizes;

  static constexpr int kConsumerThreads = kConsumers * kGroupThreads;
  static constexpr int kGatherThreads = kGroupThreads;
  static constexpr int kThreads = kConsumerThreads + 2 * kGroupThreads;
  static constexpr int kConsumerRegisters = 224, kProducerRegisters = 32;
  static_assert(kConsumerThreads * kConsumerRegisters + 2 * kGroupThreads * kProducerRegisters <=
                64 * 1024);

  // A stage holds one K step's operands. After a tile's last steps it holds one consumer's output
  // instead, so that stores overlap the next tile without a buffer of their own.
  struct alignas(1024) Stage {
    static constexpr int kRowsAt = kBoxes * Format::kWeightBoxBytes;
    static constexpr int kScalesAt = kRowsAt + (kRows + kFoldedRows) * kLineBytes;
    static constexpr int kOperandBytes = kScalesAt + Format::kScaleBytes;
    static constexpr int kOutputBytes = kConsumerBoxes * kRows * kLineBytes;

    uint8_t bytes[kOperandBytes > kOutputBytes ? kOperandBytes : kOutputBytes];

    __device__ Line* rows() { return reinterpret_cast<Line*>(bytes + kRowsAt); }
    __device__ uint8_t* scales() { return bytes + kScalesAt; }
    __device__ Line* output() { return reinterpret_cast<Line*>(bytes); }
  };

  using Cursor = StageCursor<kStages, kIsPlain>;
};

template <class Config>
struct Pipeline {
  using Cursor = typename Config::Cursor;
  using Stage = typename Config::Stage;
  using Work = typename Config::Work;
  static constexpr int kStages = Config::kStages, kConsumers = Config::kConsumers;

  // The queue of tiles needs no "empty" barriers. The producer announces tile n + 1 only after it
  // has loaded tile n, for which every role must have finished all tiles that are no longer in the
  // stages. In a cluster that holds for both blocks, so the claims need none either.
  static constexpr int kQueuedTiles = kStages > 4 ? 8 : 4;
  static_assert(kStages <= kConsumers * (kQueuedTiles - 2));
  using QueueCursor = FixedPipelineState<kQueuedTiles>;

  Stage stages[kStages];
  Work tiles[kQueuedTiles];
  Barrier announced[kQueuedTiles];
  Barrier full[kStages];          // The operands have arrived.
  Barrier output_ready[kStages];  // A consumer's output can be stored.
  Barrier empty[kStages];         // Each consumer thread is done with the stage.
  Barrier earlier_ended;          // The launch before has ended.
  Cursor producer_cursor;  // It rests here while the scheduler needs all the producer's registers.
  Mailbox claims[kQueuedTiles];  // A cluster's first block claims the tiles of both.

  // The blocks of a cluster fill each other's stages. So they go through the stages in step, and a
  // stage is empty once the consumers of both have released it.
  __device__ __forceinline__ static bool is_clustered() {
    return Config::kMayCluster && is_in_cluster();
  }

  __device__ void init(int full_arrivals, int output_threads) {
    for (Barrier& barrier : announced) barrier.init(1);
    for (Barrier& barrier : full) barrier.init(full_arrivals);
    for (Barrier& barrier : output_ready) barrier.init(output_threads);
    for (Barrier& barrier : empty) barrier.init(Config::kConsumerThreads << is_clustered());
    earlier_ended.init(1);
    producer_cursor = {};
    for (int i = 0; is_clustered() && i < kQueuedTiles; ++i) claims[i].arrived.init(1);
    cutlass::arch::fence_barrier_init();
  }

  // The block's next tile, whose expert is negative at the end. A role that keeps only this
  // reference spares its registers.
  __device__ __forceinline__ const Work& next_tile(QueueCursor& queue) {
    wait(announced[queue.index()], queue.parity());
    const Work& tile = tiles[queue.index()];
    ++queue.count;
    return tile;
  }

  __device__ __forceinline__ Stage& await_empty(Cursor cursor) {
    wait(empty[cursor.index()], cursor.parity() ^ 1);
    return stages[cursor.index()];
  }

  __device__ __forceinline__ Stage& await_full(Cursor cursor) {
    wait(full[cursor.index()], cursor.parity());
    return stages[cursor.index()];
  }

  __device__ __forceinline__ bool is_full(Cursor cursor) const {
    return has_passed(full[cursor.index()], cursor.parity());
  }

  __device__ __forceinline__ void release_for(int stage, int threads) {
    arrive_for(empty[stage], threads);
    if (is_clustered()) arrive_in_other_block(empty[stage], threads);
  }

  // A consumer's wgmma end together, so one thread can speak for all, unless each thread reads
  // weights or scales itself. The other block overwrites only what wgmma read.
  template <bool kEachThreadReads>
  __device__ __forceinline__ void release(int stage) {
    if constexpr (kEachThreadReads) {
      empty[stage].arrive();
      if (is_clustered() && threadIdx.x % kGroupThreads == 0)
        arrive_in_other_block(empty[stage], kGroupThreads);
    } else if (threadIdx.x % kGroupThreads == 0) {
      release_for(stage, kGroupThreads);
    }
  }

  // The stage that takes a consumer's output. `end` is the cursor after the tile's last step.
  __device__ __forceinline__ static int output_stage(Cursor end, int consumer) {
    return Cursor{end.count - kConsumers + consumer}.index();
  }

  // A consumer may write to its output stage once the other one has finished reading it. Named
  // barriers 0 and 1 say so.
  static_assert(kConsumers == 2);
  __device__ __forceinline__ static void allow_output(uint32_t consumer) {
    cutlass::arch::NamedBarrier::arrive(Config::kConsumerThreads, consumer);
  }
  __device__ __forceinline__ static void await_output(uint32_t consumer) {
    cutlass::arch::NamedBarrier::sync(Config::kConsumerThreads, consumer);
  }
  __device__ __forceinline__ static void sync_consumers() {
    cutlass::arch::NamedBarrier::sync(Config::kConsumerThreads, 2);
  }

  // Consumers that take turns to issue their steps stay half a step apart. So each one's epilogue
  // runs beside the other's wgmma.
  __device__ __forceinline__ static void await_turn(uint32_t consumer) {
    if (Config::kTakesTurns)
      cutlass::arch::NamedBarrier::sync(Config::kConsumerThreads, 3 + consumer);
  }
  __device__ __forceinline__ static void end_turn(uint32_t consumer) {
    if (Config::kTakesTurns)
      cutlass::arch::NamedBarrier::arrive(Config::kConsumerThreads, 4 - consumer);
  }

  __device__ __forceinline__ void hand_to_storer(int stage) {
    cutlass::arch::fence_view_async_shared();
    output_ready[stage].arrive();
  }
};

// The storer's position in the pipeline.
template <class Config>
struct Storer {
  Pipeline<Config>& pipeline;
  typename Config::Cursor cursor = {};
  uint32_t parities = 0;  // There is a bit for each stage, since not every stage holds output.

  __device__ __forceinline__ typename Config::Stage& await(int stage) {
    wait(pipeline.output_ready[stage], parities >> stage & 1);
    parities ^= 1 << stage;
    return pipeline.stages[stage];
  }

  // For each consumer, one lane calls store(consumer, its output) and then releases the stage in
  // that consumer's name.
  template <class Store>
  __device__ __forceinline__ void store_outputs(Store&& store) {
    for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
      const int index = pipeline.output_stage(cursor, consumer);
      const Line* output = await(index).output();
      if (cute::elect_one_sync()) {
        store(consumer, output);
        cute::tma_store_arrive();
        cute::tma_store_wait<0>();
        pipeline.release_for(index, kGroupThreads);
      }
      __syncwarp();
    }
  }
};

// A gatherer thread copies the same 16 bytes of every 16th row. This is where the first ones go.
template <class Config>
__device__ __forceinline__ uint32_t gather_target(Pipeline<Config>& pipeline, int thread) {
  const int chunk = thread % 8, row = thread / 8;
  return shared_address(&pipeline.stages[0].rows()[row][16 * (chunk ^ row % 8)]);
}

// An epilogue whose output fits the tile's last stages needs no steps of its own.
struct NoEpilogueSteps {
  static constexpr bool kUsesLastStages = true;
  static constexpr int kOutputThreads = kGroupThreads;

  __device__ bool gathers() const { return false; }
  __device__ int steps(const Tile&) const { return 0; }
  template <class Stage>
  __device__ void load(const Tile&, int, Stage&, Barrier&) const {}
  template <class Stage>
  __device__ void gather(const Tile&, int, Stage&, int) const {}
};

}  // namespace paddle_moe::sm90
