// What the loader, the gatherers and the storer do for training.cuh's pieces.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "kernels/gemm/sm90/transfers.cuh"

namespace paddle_moe::sm90 {

static_assert(kWeightBoxes * kLine == kDotColumns && kRowBox == 32);

enum Plane { kGate, kUp, kActivated };

// In a gated forward a group's two products make one piece, so a slot takes twice the rows.
template <bool kBackward>
struct PieceSteps {
  const TrainingParams& p;

  __device__ bool paired() const { return !kBackward && is_gated(p.activation); }
  __device__ int count(const Tile& tile) const {
    return (tile.rows + (kRowBox << paired()) - 1) / kRowBox >> paired();
  }

  __device__ __forceinline__ void load(const Tile& tile, int step, Stage& stage,
                                       Barrier& full) const {
    if constexpr (!kBackward) return full.arrive();
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);
    const bool gated = is_gated(p.activation);
    const int size = min(tile.rows - step * kRowBox, kRowBox);
    full.arrive_and_expect_tx(kWeightBoxes * sizeof stage.pieces[0][0] << gated);
#pragma unroll
    for (int plane = kGate; plane <= kUp; ++plane) {
#pragma unroll
      for (int piece = 0; piece < kWeightBoxes; ++piece) {
        if (plane == kUp && !gated) break;
        cute::SM90_TMA_LOAD_4D::copy(&p.z_in[plane], reinterpret_cast<uint64_t*>(&full), kHint,
                                     stage.pieces[piece][plane],
                                     weight_box(false, tile.n_tile, piece).first_n, kEdge - size,
                                     tile.first_row + step * kRowBox + size, +kEdge);
      }
    }
  }

  __device__ __forceinline__ void gather(const Tile& tile, int step, Stage& stage,
                                         int thread) const {
    const int row = step * kRowBox + thread;
    if (!kBackward || !p.row_weights || thread >= kRowBox || row >= tile.rows) return;
    cute::SM80_CP_ASYNC_CACHEALWAYS<float>::copy(p.row_weights[tile.first_row + row],
                                                 stage.row_weights[thread]);
  }

  // One warp.
  __device__ __forceinline__ void run_storer(Shared& shared) const {
    StageCursor cursor;
    OutputStages output_ready;
    for_each_tile(shared, [&](Tile tile) {
      cursor.count += p.k_steps;
      for (int step = 0; step < count(tile); ++step, ++cursor.count) {
        output_ready.await(shared, cursor.index());
        store(tile, step, shared.stages[cursor.index()]);
        arrive_for(shared.empty[cursor.index()], kConsumerThreads / 32);
      }
      announce_rows(p.gemm, tile);
    });
  }

  __device__ __forceinline__ void store(const Tile& tile, int step, Stage& stage) const {
    const int lane = threadIdx.x % 32, row = step * kRowBox + lane;
    if (cute::elect_one_sync()) {
#pragma unroll 1
      for (int piece = 0; piece < kWeightBoxes; ++piece) {
        const WeightBox box = weight_box(paired(), tile.n_tile, piece);
        const int first = ((step << paired()) + box.half) * kRowBox;
        const int size = min(tile.rows - first, kRowBox);
        if (size <= 0 || box.first_n >= p.gemm.shape_n) continue;
        const auto put = [&](const CUtensorMap& map, Plane plane) {
          cute::SM90_TMA_STORE_4D::copy(&map, stage.pieces[piece][plane], box.first_n, kEdge - size,
                                        tile.first_row + first + size, +kEdge);
        };
        put(p.z_out[0], kGate);
        if (is_gated(p.activation)) put(p.z_out[1], kUp);
        put(p.out, kActivated);
      }
      cute::tma_store_arrive();
    }
    if (kBackward && p.dots && row < tile.rows) {
      float dot = 0.f;
      for (const auto& dots : stage.warp_dots) dot += dots[lane];
      p.dots[int64_t{tile.n_tile} * p.gemm.segments.rows + tile.first_row + row] = dot;
    }
    cute::tma_store_wait<0>();
    __syncwarp();
  }
};

}  // namespace paddle_moe::sm90
