// The persistent, warp-specialised grouped GEMM.
//
// Weights lie on wgmma's M side and rows on its N side, whose width each tile picks, so an expert
// is padded to kRowStep rows rather than 128. A tile is 256 weight columns by up to kMaxRows rows.
//
//   warps 0-7    two math groups   mainloop.cuh, step_math.cuh, epilogue.cuh
//   warp 8       the loader        transfers.cuh: claims tiles; weights and sorted rows by TMA
//   warp 9       the storer        transfers.cuh
//   warp 10      the watcher       handover.cuh: learns when the launch before has ended
//   warps 12-15  the gatherers     transfers.cuh: rows by token, with cp.async
//
// One assert or printf in here makes ptxas serialise every wgmma.
#pragma once

#include "kernels/gemm/sm90/fp8.cuh"
#include "kernels/gemm/sm90/transfers.cuh"

namespace paddle_moe::sm90 {

template <class T, bool kTransB, Format kFormat, int kAcc>
__device__ __forceinline__ void run_tile(const KernelParams& p, Shared& shared, const Tile& tile,
                                         int group, StageCursor& cursor,
                                         float (&acc)[kConsumerBoxes][kAcc]) {
  constexpr bool kFp8 = kFormat == Format::kFp8;
  multiply<T, kTransB, true, kFormat>(p, shared, group, cursor, tile.rows, acc);
  const int first_box = tile.n_tile * kWeightBoxes + group * kConsumerBoxes;
  if (p.gemm.bias.data) add_bias<T>(p.gemm, tile.expert, first_box, acc);
  store_to_shared<T>(p.gemm.activation, acc, tile.rows,
                     shared.stages[output_stage(cursor, group)].out[0], kMaxRows);
  if (kFp8 && p.gemm.quantized_out.values) store_quantized<T>(p.gemm, shared, tile, cursor);
}

template <class T, bool kTransB, Format kFormat>
__global__ __launch_bounds__(kThreads, 1) void gemm_kernel(const __grid_constant__ KernelParams p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const bool gathers = p.gathered || kFormat == Format::kFp8;

  if (threadIdx.x == 0) {
    if (uses_weight_map(kFormat)) cute::prefetch_tma_descriptor(&p.weights);
    cute::prefetch_tma_descriptor(&p.out);
    if (!p.gathered) cute::prefetch_tma_descriptor(&p.x);
    shared.init(gathers, kGroupThreads, weight_arrivals(kFormat));
  }
  const auto consumer = [&](int group) {
    StageCursor cursor;
    float acc[kConsumerBoxes]
             [(kFormat == Format::kFp8 ? kMostFp8RowsOnN : most_rows(kFormat)) / 2] = {};
    for_each_tile(shared, [&](const Tile& tile) {
      if (has_rows_on_m<kFormat>(tile)) {
        run_tile_with_rows_on_m<T>(p, shared, tile, group, cursor);
      } else {
        run_tile<T, kTransB, kFormat>(p, shared, tile, group, cursor, acc);
      }
      hand_to_storer(shared, output_stage(cursor, group));
    });
  };
  run_roles(
      shared, p.gemm.awaited_rows != nullptr, consumer,
      [&] { run_producer<kTransB, kFormat>(p, shared, NoExtraSteps{}); },
      [&] { run_storer<kFormat>(p, shared); },
      [&](int thread) {
        if (gathers) run_gatherer<kFormat>(p, shared, thread, NoExtraSteps{});
      });
}

template <class T, bool kTransB, Format kFormat>
Status launch_gemm(const KernelParams& params, int blocks, const Gpu& gpu) {
  const Grid grid{dim3(blocks), kThreads, sizeof(Shared)};
  return launch("Hopper grouped GEMM", gemm_kernel<T, kTransB, kFormat>, grid, gpu, params);
}

}  // namespace paddle_moe::sm90
