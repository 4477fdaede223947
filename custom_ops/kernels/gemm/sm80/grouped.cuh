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
  static constexpr bool kIsUnquantized =
      std::is_same_v<Format, AmpereFormat<typename Format::Element, Unquantized>> ||
      std::is_same_v<Format, AmpereFormat<typename Format::Element, Transposed>>;

  GemmParams gemm, adapter;
  Tiling tiling;

  // Tiles of half the rows leave room for more stages, and there are more of them to fill the card.
  GroupedProblem(const GemmParams& params, const Gpu& gpu)
      : gemm(params),
        adapter(params.of_adapter()),
        tiling{kMostRows<Format, Warp>, kRowStep,
               ceil_div(params.shape_n, kBoxes * kLine / params.halves())} {
    const int rows = gemm.split_k ? gemm.segments.rows : gemm.segments.mean_rows();
    const int64_t tiles = int64_t{gemm.segments.experts} * tiling.tiles(rows);
    if (4 * rows <= tiling.max_rows || 2 * tiles <= gpu.sm_count)
      tiling.max_rows = Warp::kMostRows / 2;
  }

  long long most_tiles() const { return tiling.most_tiles(gemm.out_rows(), gemm.segments.experts); }

  __device__ bool has_adapter() const { return kIsUnquantized && gemm.adapter.rank; }
  __device__ int32_t* tile_counter() const { return gemm.tile_counter; }

  __device__ __forceinline__ Tile find(Scheduler& scheduler, int number) const {
    return scheduler.find(gemm.segments, tiling, number);
  }

  __device__ __forceinline__ TileCopies copies(const Tile& tile, int /*number*/,
                                               bool of_adapter) const {
    if constexpr (kIsUnquantized) return copies_of(of_adapter ? adapter : gemm, tile);
    return copies_of(gemm, tile);
  }

 private:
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

 protected:
  // The first of a lane's columns in one of its two boxes, and the half that they lie in.
  __device__ __forceinline__ WeightBox columns_of(const Tile& tile, int box) const {
    const auto [first_n, half] =
        weight_box(gemm.halves() == 2, tile.n_tile * kBoxes + Warp::first_box() + box);
    return {first_n + Transposer<Warp>::column(), half};
  }
};

}  // namespace paddle_moe::sm80
