// How a grouped GEMM is cut into tiles. Plain integer arithmetic, which the tests run on the CPU.
#pragma once

#include "kernels/common/arithmetic.h"

namespace paddle_moe {

struct alignas(16) Tile {
  int expert;  // negative when no tile is left
  int first_row;
  int rows;
  int n_tile;
};

struct Tiling {
  int max_rows;  // of a tile; a multiple of row_step
  int row_step;  // a tile costs as much as the next multiple of this
  int n_tiles;

  // Tiles sweep along N over a band of this many row tiles, which then stays in L2.
  static constexpr int kBandTiles = 16;

  MOE_HOST_DEVICE int row_tiles(int count) const { return ceil_div(count, max_rows); }
  MOE_HOST_DEVICE int tiles(int count) const { return row_tiles(count) * n_tiles; }

  // The `index`-th tile of an expert that owns `count` rows from `start`.
  MOE_HOST_DEVICE Tile tile(int expert, int start, int count, int index) const {
    const int before_band = index / (kBandTiles * n_tiles) * kBandTiles;
    const int band = lesser(+kBandTiles, row_tiles(count) - before_band);
    const int in_band = index - before_band * n_tiles;
    const int row_tile = before_band + in_band % band;

    // Rows are shared out evenly (272 = 144 + 128), because narrow tiles are slow.
    const int steps = ceil_div(count, row_step);
    const int share = steps / row_tiles(count), longer = steps % row_tiles(count);
    const int first = (row_tile * share + lesser(row_tile, longer)) * row_step;
    const int size = (share + (row_tile < longer)) * row_step;
    return {expert, start + first, lesser(size, count - first), in_band / band};
  }

  // No routing of `rows` rows over `experts` experts makes more tiles.
  MOE_HOST_DEVICE long long most_tiles(long long rows, int experts) const {
    return (rows / max_rows + lesser<long long>(rows, experts)) * n_tiles;
  }
};

}  // namespace paddle_moe
