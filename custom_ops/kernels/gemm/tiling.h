// How a grouped GEMM is cut into tiles. Plain integer arithmetic, which the tests run on the CPU.
#pragma once

#include "kernels/common/arithmetic.h"

namespace paddle_moe {

struct alignas(16) Tile {
  int expert;  // negative when no tile is left
  int first_row;
  int rows;
  int n_tile;
  bool shares_weights = false;  // with the other block of its cluster
};

// Tiles 2i and 2i + 1 may go to the two blocks of a cluster. They then have the same rows or the
// same weights, and so take about equally long. This needs an even number of n tiles.
enum class Sharing { kNone, kRows, kWeights };

struct Tiling {
  int max_rows;  // of a tile, without folded rows; a multiple of row_step
  int row_step;  // a tile costs as much as the next multiple of this
  int n_tiles;

  Sharing sharing = Sharing::kNone;  // Row tiles that are left over always share their rows.
  int short_rows = 0;  // a last tile of up to this many rows is far quicker than the others

  // Up to two of an expert's tiles may each take this many rows past `max_rows`, if that saves a
  // tile. A third would cost about as much as the tile.
  int folded_rows = 0;

  // Tiles sweep along N over a band of this many row tiles, which then stays in L2.
  static constexpr int kBandTiles = 16;

  MOE_HOST_DEVICE int row_tiles(int count) const {
    const int folds = (count > max_rows) + (count > 2 * max_rows);
    return ceil_div(count - folds * folded_rows, max_rows);
  }
  MOE_HOST_DEVICE int tiles(int count) const { return row_tiles(count) * n_tiles; }

  // The `index`-th tile of an expert that owns `count` rows from `start`.
  MOE_HOST_DEVICE Tile tile(int expert, int start, int count, int index) const {
    // The last band takes up to half a band more. Alone, those tiles would read all weights again.
    const int all = row_tiles(count);
    const int before_last = (all - kBandTiles / 2 - 1) / kBandTiles * kBandTiles;
    const int before_band = lesser(index / (kBandTiles * n_tiles) * kBandTiles, before_last);
    const int band = before_band == before_last ? all - before_last : kBandTiles;
    const int in_band = index - before_band * n_tiles;
    const int last_rows = count - (all - 1) * max_rows;  // if the other tiles were whole
    Place place{in_band % band, in_band / band, false};
    if (sharing != Sharing::kNone) {
      const bool ends_short = before_band == before_last && last_rows <= short_rows;
      // With shared weights, a tile with folded rows would slow down the only other one.
      const bool by_rows = sharing == Sharing::kRows || (all == 2 && last_rows > max_rows);
      place = in_cluster(place, band, by_rows ? 0 : (band - ends_short) & -2);
    }
    const int row_tile = before_band + place.row_tile;

    // Rows are shared out evenly (272 = 144 + 128), because narrow tiles are slow.
    const int step = last_rows > max_rows ? folded_rows : row_step, steps = ceil_div(count, step);
    const int share = steps / all, longer = steps % all;
    const int first = (row_tile * share + lesser(row_tile, longer)) * step;
    const int size = (share + (row_tile < longer)) * step;
    return {expert, start + first, lesser(size, count - first), place.n_tile, place.shares_weights};
  }

  // No routing of `rows` rows over `experts` experts makes more tiles.
  MOE_HOST_DEVICE long long most_tiles(long long rows, int experts) const {
    return (rows / max_rows + lesser<long long>(rows, experts)) * n_tiles;
  }

 private:
  struct Place {
    int row_tile, n_tile;
    bool shares_weights;
  };

  // Reorders the tiles of two adjacent n tiles. The first `sharers` row tiles of each come first,
  // and share weights. The remaining row tiles follow, each with both n tiles.
  MOE_HOST_DEVICE static Place in_cluster(Place place, int band, int sharers) {
    const int index = place.n_tile % 2 * band + place.row_tile, first_n = place.n_tile & -2;
    if (index >= 2 * sharers) return {index / 2, first_n + index % 2, false};
    const int second = index >= sharers;
    return {index - second * sharers, first_n + second, true};
  }
};

}  // namespace paddle_moe
