// The tiles of a grouped GEMM, for the Problems of the forward and of the backward.
#pragma once

#include "kernels/gemm/sm80/kernel.cuh"

namespace paddle_moe::sm80 {

template <class Format_, class Warp_>
struct GroupedProblem {
  using Format = Format_;
  using Warp = Warp_;
  using TileCopies = Copies<typename Format::WeightCopy, RowCopy<Format, Warp::kMostRows>>;
  static constexpr int kRowStep = Warp::kRowStep;
  static constexpr bool kHasAdapter = false;

  GemmParams gemm;
  Tiling tiling;

  // Tiles of half the rows leave room for more stages, and there are more of them to fill the card.
  GroupedProblem(const GemmParams& params, const Gpu& gpu)
      : gemm(params),
        tiling{kMostRows<Format, Warp>, kRowStep,
               ceil_div(params.shape_n, kBoxes * kLine / params.halves())} {
    const int rows = gemm.split_k ? gemm.segments.rows : gemm.segments.mean_rows();
    const int64_t tiles = int64_t{gemm.segments.experts} * tiling.tiles(rows);
    if (4 * rows <= tiling.max_rows || 2 * tiles <= gpu.sm_count)
      tiling.max_rows = Warp::kMostRows / 2;
  }

  long long most_tiles() const { return tiling.most_tiles(gemm.out_rows(), gemm.segments.experts); }

  __device__ int32_t* tile_counter() const { return gemm.tile_counter; }

  __device__ __forceinline__ Tile find(Scheduler& scheduler, int number) const {
    return scheduler.find(gemm.segments, tiling, number);
  }

  __device__ __forceinline__ TileCopies copies(const Tile& tile, int /*number*/,
                                               bool /*of_adapter*/) const {
    return copies_of(gemm, tile);
  }

 protected:
  __device__ __forceinline__ static TileCopies copies_of(const GemmParams& gemm, const Tile& tile) {
    const int first_k = tile.expert * gemm.split_k;
    const int end_k = gemm.split_k ? min(first_k + gemm.split_k, gemm.shape_k) : gemm.shape_k;
    const auto row_of = [&](int row) {
      if (row >= tile.rows) return -1;
      return gemm.row_tokens ? gemm.row_tokens[tile.first_row + row] : tile.first_row + row;
    };
    const WeightTile weights{gemm.w,      gemm.shape(), gemm.matrix(tile.expert),
                             tile.n_tile, first_k,      end_k};
    return {typename Format::WeightCopy(weights),
            {gemm, first_k, end_k, row_of},
            ceil_div(end_k - first_k, Format::kStepK)};
  }

  // The first of a lane's columns in one of its two boxes, and the half that they lie in.
  __device__ __forceinline__ WeightBox columns_of(const Tile& tile, int box) const {
    const auto [first_n, half] =
        weight_box(gemm.halves() == 2, tile.n_tile * kBoxes + Warp::first_box() + box);
    return {first_n + Transposer<Warp>::column(), half};
  }
};

// Adapters get kernels of their own, because a second pass would slow all other GEMMs by 3%.
template <class Problem>
struct WithAdapter : Problem {
  static constexpr bool kHasAdapter = true;

  GemmParams adapter;

  __device__ __forceinline__ auto copies(const Tile& tile, int /*number*/, bool of_adapter) const {
    return Problem::copies_of(of_adapter ? adapter : this->gemm, tile);
  }
};

template <class Problem>
Status launch_grouped(const char* name, const Problem& p, const Gpu& gpu) {
  using Format = typename Problem::Format;
  using T = typename Format::Element;
  if constexpr (std::is_same_v<Format, AmpereFormat<T, Unquantized>> ||
                std::is_same_v<Format, AmpereFormat<T, Transposed>>) {
    if (p.gemm.adapter.rank)
      return launch_gemm(name, WithAdapter<Problem>{p, p.gemm.of_adapter()}, p.most_tiles(), gpu);
  }
  return launch_gemm(name, p, p.most_tiles(), gpu);
}

}  // namespace paddle_moe::sm80
