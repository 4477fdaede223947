// A block multiplies 64 rows by 128 columns of w: 128 features, or the gate and up of 64.
#include <algorithm>

#include "kernels/gemm/portable/portable.h"
#include "kernels/gemm/portable/prefetch.cuh"
#include "kernels/gemm/scheduler.cuh"

namespace paddle_moe::portable {
namespace {

template <class X, class W, bool kTransB>
__device__ void multiply(const GemmParams& p, const Tile& tile,
                         Operands<Operand<W>, kTransB>& operands, Sums& sums) {
  using Shared = Operands<Operand<W>, kTransB>;
  const int tile_features = kTileColumns / p.halves();
  const W* w = static_cast<const W*>(p.w.data) + p.matrix(tile.expert) * p.columns() * p.depth;
  Prefetch<X, kTileRows, kDepthStep> next_x;
  Prefetch<W, Shared::kWeightRows, Shared::kWeightColumns> next_w;

  const auto read = [&](int first_k) {
    next_x.read([&](int row, int k) -> Span<X> {
      if (row >= tile.rows) return {nullptr, 0};
      row += tile.first_row;
      k += first_k;
      const int64_t token = p.row_tokens ? p.row_tokens[row] : row;
      return {static_cast<const X*>(p.x.data) + token * p.depth + k, p.depth - k};
    });
    next_w.read([&](int major, int minor) -> Span<W> {
      const int k = first_k + (kTransB ? minor : major), in_tile = kTransB ? major : minor;
      const bool is_up = in_tile >= tile_features;
      const int feature = (tile.feature_tile - is_up) * tile_features + in_tile;
      const int64_t column = feature + (is_up ? p.features : 0);
      if (k >= p.depth || feature >= p.features) return {nullptr, 0};
      if (kTransB) return {w + column * p.depth + k, p.depth - k};
      return {w + k * p.columns() + column, p.features - feature};
    });
  };

  Product<Operand<W>, kTransB> product;
  const int first_k = tile.expert * p.split_depth;
  const int end_k = p.split_depth ? min(first_k + p.split_depth, p.depth) : p.depth;
  read(first_k);
  for (int k = first_k; k < end_k; k += kDepthStep) {
    next_x.write(operands.x);
    next_w.write(operands.w);
    __syncthreads();
    if (k + kDepthStep < end_k) read(k + kDepthStep);
    product.add(operands, tile.rows);
    __syncthreads();
  }
  product.write(sums);
}

__device__ void finish(const GemmParams& p, const Tile& tile, const Sums& sums) {
  with_activation(p.activation, [&](auto activation) {
    constexpr Activation kActivation = decltype(activation)::value;
    constexpr int kFeatures = is_gated(kActivation) ? kTileColumns / 2 : kTileColumns;
    const int column = threadIdx.x % kFeatures, feature = tile.feature_tile * kFeatures + column;
    if (feature >= p.features) return;
    const auto bias = [&](int half) {
      return p.adds_bias(tile.expert)
                 ? load(p.bias, tile.expert * p.columns() + half * p.features + feature)
                 : 0;
    };
    const float gate_bias = bias(0), up_bias = is_gated(kActivation) ? bias(1) : 0.f;
    for (int row = threadIdx.x / kFeatures; row < tile.rows; row += kThreads / kFeatures) {
      const float gate = sums[row][column] + gate_bias;
      const float up = is_gated(kActivation) ? sums[row][column + kFeatures] + up_bias : 0.f;
      const int64_t out_row = p.out_row(tile.expert, tile.first_row + row);
      store(p.out, out_row * p.features + feature, activate<kActivation>(gate, up));
      if (!p.pre_activation) continue;
      const MutableFloats z{p.pre_activation, p.out.dtype};
      store(z, out_row * p.columns() + feature, gate);
      if (is_gated(kActivation)) store(z, out_row * p.columns() + p.features + feature, up);
    }
  });
}

template <class X, class W, bool kTransB>
__global__ __launch_bounds__(kThreads) void gemm_kernel(const GemmParams p, const Tiling tiling) {
  using Shared = Operands<Operand<W>, kTransB>;
  static_assert(sizeof(Shared) <= sizeof(Sums), "the sums take the operands' place");
  __shared__ __align__(32) Sums sums;
  await_earlier_kernels();
  Scheduler scheduler;
  for (int number = blockIdx.x;; number += gridDim.x) {
    const Tile tile = scheduler.find(p.segments, tiling, number);
    if (tile.expert < 0) return;
    multiply<X, W, kTransB>(p, tile, reinterpret_cast<Shared&>(sums), sums);
    __syncthreads();
    finish(p, tile, sums);
    __syncthreads();
  }
}

}  // namespace

Status run(const GemmParams& params, const Gpu& gpu) {
  const Tiling tiling{kTileRows, 16, ceil_div(params.features, kTileColumns / params.halves())};
  const long long tiles = tiling.most_tiles(params.out_rows(), params.segments.experts);
  const Grid grid{dim3(std::min(tiles, 64ll * gpu.sm_count)), kThreads};
  return with_type(params.x.dtype, [&](auto type) -> Status {
    using X = decltype(type);
    const bool mixed = params.w.dtype != params.x.dtype;
    if (mixed && !(params.trans_b && params.w.dtype == DType::kFloat32)) {
      return {"grouped GEMM: weights of another dtype than x must be float32 and transposed"};
    }
    const auto kernel = mixed
                            ? gemm_kernel<X, float, true>
                            : (params.trans_b ? gemm_kernel<X, X, true> : gemm_kernel<X, X, false>);
    return launch("grouped GEMM", kernel, grid, gpu, params, tiling);
  });
}

}  // namespace paddle_moe::portable
