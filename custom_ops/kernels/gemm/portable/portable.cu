// A block multiplies 64 rows by 128 columns of w: 128 features, or the gate and up of 64.
#include <algorithm>

#include "kernels/gemm/portable/portable.h"
#include "kernels/gemm/portable/products.cuh"
#include "kernels/gemm/scheduler.cuh"

namespace paddle_moe::portable {
namespace {

constexpr int kPack = 8;

// Elements of a row in global memory. Those from `size` on read as zero.
template <class T>
struct Span {
  const T* data;
  int size;
};

// A [kRows,kColumns] operand on its way to shared memory, in registers while the last is
// multiplied.
template <class T, int kRows, int kColumns>
class Prefetch {
  static constexpr int kPacks = kRows * kColumns / kPack / kThreads;

 public:
  template <class Locate>
  __device__ void read(Locate&& locate) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const Span<T> span = locate(row(i), column());
      if (span.size >= kPack && rows_aligned(span.data, 0)) {
        packs_[i] = *reinterpret_cast<const Pack<T, kPack>*>(span.data);
      } else {
        for (int j = 0; j < kPack; ++j) packs_[i].values[j] = j < span.size ? span.data[j] : T(0.f);
      }
    }
  }

  template <class U, int kStride>
  __device__ void write(U (&shared)[kRows][kStride]) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      Pack<U, kPack> converted;
      for (int j = 0; j < kPack; ++j) converted.values[j] = static_cast<U>(packs_[i].values[j]);
      *reinterpret_cast<Pack<U, kPack>*>(&shared[row(i)][column()]) = converted;
    }
  }

 private:
  __device__ static int row(int i) { return (threadIdx.x + i * kThreads) / (kColumns / kPack); }
  __device__ static int column() { return threadIdx.x % (kColumns / kPack) * kPack; }

  Pack<T, kPack> packs_[kPacks];
};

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
      const float up = is_gated(kActivation) ? sums[row][column + kFeatures] + up_bias : 0.f;
      store(p.out, p.out_row(tile.expert, tile.first_row + row) * p.features + feature,
            activate<kActivation>(sums[row][column] + gate_bias, up));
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
