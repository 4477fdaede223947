// How a grouped GEMM is cut into tiles. Plain integer arithmetic, which the tests run on the CPU.
#pragma once

#include "kernels/common/arithmetic.h"

namespace paddle_moe {

struct alignas(16) Tile {
  int expert;  // negative when no tile is left
  int first_row;
  int rows;  // may be 0 in a cluster's later blocks
  int feature_tile;
};

// A job is `cluster` tiles of one expert that share their features and differ in their rows.
struct Tiling {
  int max_rows;  // of a tile; a multiple of row_step
  int row_step;  // a tile costs as much as the next multiple of this
  int cluster;
  int feature_tiles;

  // Jobs sweep the features over a band of this many row tiles, which then stays in L2.
  static constexpr int kBandTiles = 16;

  MOE_HOST_DEVICE int row_jobs(int count) const { return ceil_div(count, max_rows * cluster); }
  MOE_HOST_DEVICE int jobs(int count) const { return row_jobs(count) * feature_tiles; }

  // Block `rank`'s tile in job `job` of an expert that owns `count` rows from `start`.
  MOE_HOST_DEVICE Tile tile(int expert, int start, int count, int job, int rank) const {
    const int full_band = kBandTiles / cluster;
    const int before_band = job / (full_band * feature_tiles) * full_band;
    const int band = lesser(full_band, row_jobs(count) - before_band);
    const int in_band = job - before_band * feature_tiles;
    const int row_tile = (before_band + in_band % band) * cluster + rank;

    // Rows are shared out evenly (272 = 96 + 96 + 80), because narrow tiles are slow.
    const int tiles = row_jobs(count) * cluster, steps = ceil_div(count, row_step);
    const int share = steps / tiles, longer = steps % tiles;
    const int first = (row_tile * share + lesser(row_tile, longer)) * row_step;
    const int size = (share + (row_tile < longer)) * row_step;
    return {expert, start + first, size == 0 ? 0 : lesser(size, count - first), in_band / band};
  }

  // No routing of `rows` rows over `experts` experts makes more jobs.
  MOE_HOST_DEVICE long long most_jobs(int rows, int experts) const {
    return (0ll + rows / (max_rows * cluster) + lesser(rows, experts)) * feature_tiles;
  }
};

}  // namespace paddle_moe
