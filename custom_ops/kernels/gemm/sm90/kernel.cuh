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

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/gemm/sm90/epilogue.cuh"
#include "kernels/gemm/sm90/transfers.cuh"

namespace paddle_moe::sm90 {

constexpr int kMathRegisters = 224;
constexpr int kTransferRegisters = 32;
static_assert((kMathGroups * kMathRegisters + 2 * kTransferRegisters) * kGroupThreads <= 64 * 1024);

template <class T, bool kTransB>
__global__ __launch_bounds__(kThreads, 1) void gemm_kernel(const __grid_constant__ KernelParams p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  // The shuffle shows the compiler that a warp's lanes agree.
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  const bool gathered = p.gemm.row_tokens != nullptr;

  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&p.weights);
    cute::prefetch_tma_descriptor(&p.out);
    if (!gathered) cute::prefetch_tma_descriptor(&p.x);
    shared.init(gathered);
  }
  __syncthreads();
  await_earlier_kernels();

  if (warp < 4 * kMathGroups) {
    cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
    const int group = warp / 4;
    SlotCursor cursor;
    Sums sums;
    for_each_tile(shared, [&](const Tile& tile) {
      multiply<T, kTransB>(p, shared, group, cursor, tile.rows, sums);
      finish<T>(p.gemm, shared, tile, group, staging_slot(cursor, group), sums);
    });
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kTransferRegisters>();
    if (warp == 4 * kMathGroups) {
      run_loader<kTransB>(p, shared);
    } else if (warp == 4 * kMathGroups + 1) {
      run_storer(p, shared);
    } else if (gathered && warp >= 4 * (kMathGroups + 1)) {
      run_gatherer(p, shared, threadIdx.x % kGatherThreads);
    }
  }
}

template <class T, bool kTransB>
Status launch_gemm(const KernelParams& params, int blocks, const Gpu& gpu) {
  const Grid grid{dim3(blocks), kThreads, sizeof(Shared)};
  return launch("grouped GEMM", gemm_kernel<T, kTransB>, grid, gpu, params);
}

}  // namespace paddle_moe::sm90
