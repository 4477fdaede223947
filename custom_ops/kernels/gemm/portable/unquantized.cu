// The portable GEMM on unquantised weights.
#include "kernels/gemm/backends.h"
#include "kernels/gemm/portable/tile.cuh"

namespace paddle_moe::portable {
namespace {

template <class X, class W, bool kTransB>
__device__ void add_steps(const GemmParams& p, const Tile& tile,
                          Operands<Operand<W>, kTransB>& operands, Mma<Operand<W>, kTransB>& mma) {
  using Shared = Operands<Operand<W>, kTransB>;
  const W* w = static_cast<const W*>(p.w.values) + p.matrix(tile.expert) * p.columns() * p.shape_k;
  Prefetch<X, kTileRows, kTileK> next_x;
  Prefetch<W, Shared::kWeightRows, Shared::kWeightColumns> next_w;

  const auto read = [&](int first_k) {
    next_x.read([&](int row, int k) { return row_span<X>(p, tile, row, first_k + k); });
    next_w.read([&](int major, int minor) -> Span<W> {
      const int k = first_k + (kTransB ? minor : major);
      const auto [half, n] = column_of(p, tile, kTransB ? major : minor);
      const int64_t column = n + (half ? p.shape_n : 0);
      if (k >= p.shape_k || n >= p.shape_n) return {nullptr, 0};
      if (kTransB) return {w + column * p.shape_k + k, p.shape_k - k};
      return {w + k * p.columns() + column, p.shape_n - n};
    });
  };

  const int first_k = tile.expert * p.split_k;
  const int end_k = p.split_k ? min(first_k + p.split_k, p.shape_k) : p.shape_k;
  read(first_k);
  for (int k = first_k; k < end_k; k += kTileK) {
    next_x.write(operands.x);
    next_w.write(operands.w);
    __syncthreads();
    if (k + kTileK < end_k) read(k + kTileK);
    mma.add(operands, tile.rows);
    __syncthreads();
  }
}

template <class X, class W, bool kTransB>
__global__ __launch_bounds__(kThreads) void gemm_kernel(const GemmParams p, const Tiling tiling) {
  using Shared = Operands<Operand<W>, kTransB>;
  static_assert(sizeof(Shared) <= sizeof(Accumulators),
                "the accumulators take the operands' place");
  compute_tiles(p, tiling, [&](const Tile& tile, Accumulators& acc) {
    Mma<Operand<W>, kTransB> mma;
#pragma unroll 1
    for (int pass = 0; pass <= (p.adapter.rank > 0); ++pass)
      add_steps<X, W, kTransB>(pass ? p.of_adapter() : p, tile, reinterpret_cast<Shared&>(acc),
                               mma);
    mma.write(acc);
  });
}

}  // namespace

Status run_gemm(const GemmParams& params, const Gpu& gpu) {
  return with_type(params.x.dtype, [&](auto type) -> Status {
    using X = decltype(type);
    const bool mixed = params.w.dtype != params.x.dtype;
    if (mixed && !(params.w.transposed && params.w.dtype == DType::kFloat32)) {
      return {"grouped GEMM: weights of another dtype than x must be float32 and transposed"};
    }
    const auto kernel =
        mixed ? gemm_kernel<X, float, true>
              : (params.w.transposed ? gemm_kernel<X, X, true> : gemm_kernel<X, X, false>);
    return launch_tiles(kernel, params, gpu);
  });
}

}  // namespace paddle_moe::portable
