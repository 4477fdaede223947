// Finds a tile by its number, from the plan's counts, with no table in memory.
#pragma once

#include "kernels/common/warp.cuh"
#include "kernels/gemm/gemm.h"
#include "kernels/gemm/tiling.h"

namespace paddle_moe {

// Tiles are numbered expert by expert. A warp holds a window of 32 experts, one to a lane, and
// slides it forward: all its lanes call find() together, with numbers that never decrease.
class Scheduler {
 public:
  __device__ Tile find(const Segments& segments, const Tiling& tiling, int number) {
    unsigned owners;
    while ((owners = __ballot_sync(kWholeWarp, number < tiles_end_)) == 0) {
      if (window_ + 32 >= segments.experts) return {-1, 0, 0, 0};
      slide(segments, tiling);
    }
    const int owner = __ffs(owners) - 1;
    const int start = __shfl_sync(kWholeWarp, start_, owner);
    const int count = __shfl_sync(kWholeWarp, count_, owner);
    const int before = __shfl_sync(kWholeWarp, tiles_end_, owner) - tiling.tiles(count);
    return tiling.tile(window_ + owner, start, count, number - before);
  }

 private:
  __device__ void slide(const Segments& segments, const Tiling& tiling) {
    const int lane = threadIdx.x % 32;
    window_ += 32;
    const bool exists = window_ + lane < segments.experts;
    start_ = exists ? segments.start(window_ + lane) : 0;
    count_ = exists ? segments.count(window_ + lane) : 0;
    const int tiles = warp_running_sum(tiling.tiles(count_));
    tiles_end_ = __shfl_sync(kWholeWarp, tiles_end_, 31) + tiles;
  }

  int window_ = -32;  // its first expert
  int start_ = 0, count_ = 0;
  int tiles_end_ = 0;  // the tiles of all experts up to and including this lane's
};

}  // namespace paddle_moe
