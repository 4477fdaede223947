// How one GEMM hands its rows to the next, an expert at a time: see GemmParams::follow().
//
// The second cannot deadlock, since it is launched only once every block of the first runs. If the
// first counts nothing, as on the portable back end, the second waits for its end.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "kernels/gemm/sm90/pipeline.cuh"

namespace paddle_moe::sm90 {

// The storer's warp, after it has stored a tile.
__device__ __forceinline__ void announce_rows(const GemmParams& p, const Tile& tile) {
  if (!p.finished_rows) return;
  if (cute::elect_one_sync()) {
    // So far it has waited only until the stores had read their slots.
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    asm volatile("red.release.gpu.add.s32 [%0], %1;" ::"l"(p.finished_rows + tile.expert),
                 "r"(tile.rows)
                 : "memory");
  }
  __syncwarp();
}

// The loader's thread, before it announces a tile.
__device__ __forceinline__ void await_rows(const KernelParams& p, Shared& shared, int expert) {
  if (!p.gemm.awaited_rows) return;
  for (WaitLimit limit; !has_passed(shared.earlier_ended, 0); limit.spend()) {
    const int all = p.gemm.segments.count(expert) * p.awaited_tiles;
    int finished;
    asm volatile("ld.acquire.gpu.s32 %0, [%1];"
                 : "=r"(finished)
                 : "l"(p.gemm.awaited_rows + expert)
                 : "memory");
    if (finished == all) {
      asm volatile("fence.proxy.async.global;" ::: "memory");
      return;
    }
  }
}

}  // namespace paddle_moe::sm90
