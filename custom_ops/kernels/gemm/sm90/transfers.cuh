// The three roles that move data: the loader, the gatherers and the storer.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/gemm/scheduler.cuh"
#include "kernels/gemm/sm90/handover.cuh"

namespace paddle_moe::sm90 {

// A kernel may pass more slots through the ring after a tile's depth steps: see training.cuh.
struct NoExtraSteps {
  __device__ int count(const Tile&) const { return 0; }
  __device__ void load(const Tile&, int, Stage&, Barrier&) const {}
  __device__ void gather(const Tile&, int, Stage&, int) const {}
};

// Calls f(row in tile, coordinate 1, coordinate 2) for each box of a tile's rows. The coordinates
// make TMA clip the last box at the tile's end: see row_map() in tensor_maps.cuh.
template <class F>
__device__ __forceinline__ void for_each_row_box(const Tile& tile, F&& f) {
#pragma unroll
  for (int row = 0; row < kMaxRows; row += kRowBox) {
    if (row >= tile.rows) break;
    const int size = min(tile.rows - row, kRowBox);
    f(row, kEdge - size, tile.first_row + row + size);
  }
}

template <bool kTransB, Format kFormat>
__device__ __forceinline__ void load_step(const KernelParams& p, const Tile& tile, int step,
                                          Stage& stage, Barrier& full) {
  const int row_bytes = p.gathered ? 0 : ceil_div(tile.rows, kRowBox) * kRowBox * kLineBytes;
  WeightLoader<kFormat, kWeightBoxes, 1, kTransB>(p.weights, p.gemm, tile.expert, tile.n_tile)
      .load(step, stage.weights[0], stage.scales, full, row_bytes, kKeepInL2);
  if (p.gathered) return;
  for_each_row_box(tile, [&](int row, int c1, int c2) {
    cute::SM90_TMA_LOAD_4D::copy(&p.x, reinterpret_cast<uint64_t*>(&full), kKeepInL2,
                                 stage.rows[row], step * kLine, c1, c2, +kEdge);
  });
}

// One warp. It claims each tile as late as it can, which balances the load between blocks.
template <bool kTransB, Format kFormat = Format::kUnquantized, class Extra>
__device__ __forceinline__ void run_producer(const KernelParams& p, Shared& shared,
                                             const Extra& extra) {
  Scheduler scheduler;
  int number = blockIdx.x;
  for (FixedPipelineState<kQueuedTiles> queue;; ++queue.count) {
    const Tile tile = scheduler.find(p.gemm.segments, p.tiling, number);
    if (cute::elect_one_sync()) {
      if (kFormat != Format::kFp8 && tile.expert >= 0) await_rows(p, shared, tile.expert);
      shared.tiles[queue.index()] = tile;
      shared.announced[queue.index()].arrive();
      StageCursor cursor = shared.producer_cursor;
#pragma unroll 1
      for (int step = 0; tile.expert >= 0 && step < p.k_steps; ++step, ++cursor.count) {
        wait(shared.empty[cursor.index()], cursor.parity() ^ 1);
        load_step<kTransB, kFormat>(p, tile, step, shared.stages[cursor.index()],
                                    shared.full[cursor.index()]);
      }
#pragma unroll 1
      for (int step = 0; step < extra.count(tile); ++step, ++cursor.count) {
        wait(shared.empty[cursor.index()], cursor.parity() ^ 1);
        extra.load(tile, step, shared.stages[cursor.index()], shared.full[cursor.index()]);
      }
      shared.producer_cursor = cursor;
    }
    __syncwarp();
    if (tile.expert < 0) return;
    if (threadIdx.x % 32 == 0 && p.gemm.tile_counter) number = atomicAdd(p.gemm.tile_counter, 1);
    number = __shfl_sync(kWholeWarp, number, 0) + gridDim.x;
  }
}

// Four warps copy each row's token straight from x, 8 threads to a line. Two are too few: beside
// running wgmma, a warp issues only one copy in about 55 cycles. They also bring the rows' scales
// or routing weights, even if TMA brings the rows.
template <Format kFormat = Format::kUnquantized, class Extra>
__device__ __forceinline__ void run_gatherer(const KernelParams& p, Shared& shared, int thread,
                                             const Extra& extra) {
  constexpr int kRowsPerPass = kGatherThreads / 8, kPasses = most_rows(kFormat) / kRowsPerPass;
  constexpr bool kFp8 = kFormat == Format::kFp8;
  static_assert(kRowsPerPass % 8 == 0, "a thread keeps its place in the swizzle pattern");
  const int chunk = thread % 8, first_row = thread / 8, row_bytes = (kFp8 ? 1 : 2) * p.gemm.shape_k;
  const uint32_t first_target =
      cute::cast_smem_ptr_to_uint(&shared.stages[0].rows[first_row][16 * (chunk ^ first_row % 8)]);
  StageCursor cursor;
  for_each_tile(shared, [&](Tile tile) {
    // Padding repeats the last row. Counting back from it leaves the compiler no offsets to hold
    // between tiles, and to spill.
    const auto token_of = [&](int own_row, int further) {
      const int last = tile.rows - 1,
                row = tile.first_row + last - max(last - own_row - further, 0);
      return p.gemm.row_tokens ? p.gemm.row_tokens[row] : row;
    };
    int tokens[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) tokens[i] = token_of(first_row, i * kRowsPerPass);
    const int scaled_token = kFp8 ? token_of(thread, 0) : 0;
#pragma unroll 1
    for (int step = 0; step < p.k_steps; ++step, ++cursor.count) {
      // Past the depth it writes zeros: the weights are zero there, but 0 · stale NaN is not.
      const int offset = step * kLineBytes + 16 * chunk;
      const bool inside = offset < row_bytes;
      const char* x = static_cast<const char*>(p.gemm.x.data) + (inside ? offset : 0);
      // A stride that may change keeps the compiler from holding every row's offset, and spilling.
      const int stride = inside ? row_bytes : 0;
      const uint32_t target = first_target + cursor.index() * sizeof(Stage);
      wait(shared.empty[cursor.index()], cursor.parity() ^ 1);
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        if (i * kRowsPerPass / kRowStep * kRowStep >= tile.rows || !p.gathered) continue;
        copy_chunk(target + i * kRowsPerPass * kLineBytes, x, tokens[i], stride, inside ? 16 : 0);
      }
      if constexpr (kFp8) {
        load_row_scale(p.gemm, scaled_token, step,
                       shared.stages[cursor.index()].scales.rows[thread]);
      }
      cutlass::arch::cpasync_barrier_arrive_noinc(
          reinterpret_cast<uint64_t*>(&shared.full[cursor.index()]));
    }
#pragma unroll 1
    for (int step = 0; step < extra.count(tile); ++step, ++cursor.count) {
      wait(shared.empty[cursor.index()], cursor.parity() ^ 1);
      extra.gather(tile, step, shared.stages[cursor.index()], thread);
      cutlass::arch::cpasync_barrier_arrive_noinc(
          reinterpret_cast<uint64_t*>(&shared.full[cursor.index()]));
    }
  });
}

__device__ __forceinline__ void hand_to_storer(Shared& shared, int stage) {
  cutlass::arch::fence_view_async_shared();
  shared.output_ready[stage].arrive();
}

// The storer's view of the staging barriers.
struct OutputStages {
  uint32_t parities = 0;  // a bit a slot, since slots are not staged in turn

  __device__ void await(Shared& shared, int stage) {
    wait(shared.output_ready[stage], parities >> stage & 1);
    parities ^= 1 << stage;
  }

  // For each math group, has one lane call store(group, its staged slot), and then free the slot in
  // that group's name. `end` is the cursor after the tile's last step.
  template <class Store>
  __device__ __forceinline__ void store_tile(Shared& shared, StageCursor end, Store&& store) {
    for (int group = 0; group < kConsumers; ++group) {
      const int stage = output_stage(end, group);
      await(shared, stage);
      if (cute::elect_one_sync()) {
        store(group, shared.stages[stage]);
        cute::tma_store_arrive();
        cute::tma_store_wait<0>();
        arrive_for(shared.empty[stage], kGroupThreads);
      }
      __syncwarp();
    }
  }
};

// One warp.
template <Format kFormat>
__device__ __forceinline__ void run_storer(const KernelParams& p, Shared& shared) {
  const bool gated = is_gated(p.gemm.activation);
  StageCursor cursor;
  OutputStages output_ready;
  for_each_tile(shared, [&](Tile tile) {
    cursor.count += p.k_steps;
    output_ready.store_tile(shared, cursor, [&](int group, Stage& stage) {
      if (kFormat == Format::kFp8 && p.gemm.quantized_out.values) return;  // already stored
      // A math group has some of the boxes for all rows, or all boxes for some of the rows.
      const bool on_m = has_rows_on_m<kFormat>(tile);
      Tile part = tile;
      if (on_m) part.first_row += group * kLine, part.rows = min(tile.rows - group * kLine, kLine);
      for (int box = 0; box < (on_m ? kWeightBoxes : kConsumerBoxes); box += p.gemm.halves()) {
        const int n =
            weight_box(gated, tile.n_tile, (on_m ? 0 : group * kConsumerBoxes) + box).first_n;
        if (n >= p.gemm.shape_n) break;
        const auto* lines = stage.out[0] + box * (on_m ? kLine : kMaxRows);
        for_each_row_box(part, [&](int row, int c1, int c2) {
          cute::SM90_TMA_STORE_4D::copy(&p.out, lines[row], n, c1, c2, +kEdge);
        });
      }
    });
    if (kFormat != Format::kFp8) announce_rows(p.gemm, tile);
  });
}

}  // namespace paddle_moe::sm90
