// What the forward kernels share. A block multiplies 64 rows by 128 columns of w: 128 outputs, or
// the gate and up of 64.
#pragma once

#include <algorithm>

#include "kernels/gemm/portable/prefetch.cuh"
#include "kernels/gemm/scheduler.cuh"

namespace paddle_moe::portable {

struct Column {
  int half, n;  // n may lie past the last column.
};

__device__ inline Column column_of(const GemmParams& p, const Tile& tile, int in_tile) {
  const int tile_n = kTileColumns / p.halves(), half = in_tile >= tile_n;
  return {half, (tile.n_tile - half) * tile_n + in_tile};
}

__device__ inline int64_t token_of(const GemmParams& p, const Tile& tile, int row) {
  return p.row_tokens ? p.row_tokens[tile.first_row + row] : tile.first_row + row;
}

// A tile's row of x, from k on.
template <class X>
__device__ Span<X> row_span(const GemmParams& p, const Tile& tile, int row, int k) {
  if (row >= tile.rows) return {nullptr, 0};
  return {static_cast<const X*>(p.x.data) + token_of(p, tile, row) * p.shape_k + k, p.shape_k - k};
}

__device__ inline void finish(const GemmParams& p, const Tile& tile, const Accumulators& acc) {
  with_activation(p.activation, [&](auto function) {
    constexpr int kTileN = decltype(function)::kGated ? kTileColumns / 2 : kTileColumns;
    const int column = threadIdx.x % kTileN, n = tile.n_tile * kTileN + column;
    if (n >= p.shape_n) return;
    const auto bias = [&](int half) {
      return p.adds_bias(tile.expert)
                 ? load(p.bias, tile.expert * p.columns() + half * p.shape_n + n)
                 : 0;
    };
    const float gate_bias = bias(0), up_bias = function.kGated ? bias(1) : 0.f;
    for (int row = threadIdx.x / kTileN; row < tile.rows; row += kThreads / kTileN) {
      const float gate = fmaf(acc[row][column], p.scale, gate_bias);
      const float up = function.kGated ? acc[row][column + kTileN] + up_bias : 0.f;
      const int64_t out_row = p.out_row(tile.expert, tile.first_row + row);
      store(p.out, out_row * p.shape_n + n, function.value(gate, up));
      if (!p.pre_activation) continue;
      const MutableFloats z{p.pre_activation, p.out.dtype};
      store(z, out_row * p.columns() + n, gate);
      if (function.kGated) store(z, out_row * p.columns() + p.shape_n + n, up);
    }
  });
}

// A kernel's body. multiply(tile, acc) may keep its operands in `acc` until it fills them.
template <class Multiply>
__device__ void compute_tiles(const GemmParams& p, const Tiling& tiling, Multiply&& multiply) {
  __shared__ __align__(32) Accumulators acc;
  await_earlier_kernels();
  Scheduler scheduler;
  for (int number = blockIdx.x;; number += gridDim.x) {
    const Tile tile = scheduler.find(p.segments, tiling, number);
    if (tile.expert < 0) return;
    multiply(tile, acc);
    __syncthreads();
    finish(p, tile, acc);
    __syncthreads();
  }
}

inline Status launch_tiles(void (*kernel)(GemmParams, Tiling), const GemmParams& params,
                           const Gpu& gpu) {
  const Tiling tiling{kTileRows, 16, ceil_div(params.shape_n, kTileColumns / params.halves())};
  const long long tiles = tiling.most_tiles(params.out_rows(), params.segments.experts);
  const Grid grid{dim3(std::min(tiles, 64ll * gpu.sm_count)), kThreads};
  return launch("portable grouped GEMM", kernel, grid, gpu, params, tiling);
}

}  // namespace paddle_moe::portable
