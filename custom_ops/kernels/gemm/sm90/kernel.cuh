// The persistent, warp-specialised grouped GEMM.
//
// Weights lie on wgmma's M side and rows on its N side, whose width each tile picks, so an expert
// is padded to kRowStep rows rather than 128. A tile is 256 weight columns by up to kMaxRows rows.
//
//   warps 0-7    two math groups   mainloop.cuh, epilogue.cuh
//   warp 8       the loader        transfers.cuh: claims tiles; weights and sorted rows by TMA
//   warp 9       the storer        transfers.cuh
//   warps 12-15  the gatherers     transfers.cuh: rows by token, with cp.async
//
// One assert or printf in here makes ptxas serialise every wgmma.
#pragma once

#include "kernels/gemm/sm90/epilogue.cuh"
#include "kernels/gemm/sm90/transfers.cuh"

namespace paddle_moe::sm90 {

template <class T, bool kTransB>
__global__ __launch_bounds__(kThreads, 1) void gemm_kernel(const __grid_constant__ KernelParams p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);

  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&p.weights);
    cute::prefetch_tma_descriptor(&p.out);
    if (!p.gathered) cute::prefetch_tma_descriptor(&p.x);
    shared.init(p.gathered, kGroupThreads);
  }
  const auto math = [&](int group) {
    SlotCursor cursor;
    Sums sums;
    for_each_tile(shared, [&](Tile tile) {
      multiply<T, kTransB, true>(p, shared, group, cursor, tile.rows, sums);
      finish<T>(p.gemm, shared, tile, group, staging_slot(cursor, group), sums);
    });
  };
  run_roles(
      math, [&] { run_loader<kTransB>(p, shared, NoExtraSteps{}); }, [&] { run_storer(p, shared); },
      [&](int thread) {
        if (p.gathered) run_gatherer(p, shared, thread, NoExtraSteps{});
      });
}

template <class T, bool kTransB>
Status launch_gemm(const KernelParams& params, int blocks, const Gpu& gpu) {
  const Grid grid{dim3(blocks), kThreads, sizeof(Shared)};
  return launch("grouped GEMM", gemm_kernel<T, kTransB>, grid, gpu, params);
}

}  // namespace paddle_moe::sm90
