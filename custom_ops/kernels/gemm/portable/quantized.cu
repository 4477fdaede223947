// The portable GEMM on quantised weights. Codes are decoded on their way to shared memory, which is
// exact. Each scale then multiplies the float32 results of its own part of K.
#include "kernels/formats/dtypes.cuh"
#include "kernels/gemm/backends.h"
#include "kernels/gemm/portable/tile.cuh"

namespace paddle_moe::portable {
namespace {

static_assert(kThreads == kTileColumns, "a thread loads and scales one column");
static_assert(kTileK == kSliceK);

// The counterpart of Prefetch for one column's slice in fragment order.
template <class F>
struct SlicePrefetch {
  typename F::Order::Slice slice;
  float zero_point = 0.f;

  template <class T, int kStride>
  __device__ void write(T (&shared)[kTileColumns][kStride]) const {
#pragma unroll
    for (int first = 0; first < kSliceK; first += kPack) {
      Pack<T, kPack> decoded;
#pragma unroll
      for (int i = 0; i < kPack; ++i)
        decoded.values[i] = static_cast<T>(F::decode(slice.code(first + i)) - zero_point);
      *reinterpret_cast<Pack<T, kPack>*>(&shared[threadIdx.x][first]) = decoded;
    }
  }
};

// T is what shared memory holds. Row-major codes have x's type.
template <class X, class T, class F>
__device__ void multiply(const GemmParams& p, const Tile& tile, Accumulators& acc) {
  constexpr bool kRowMajor = F::Order::kIsRowMajor;
  __shared__ float row_scales[kTileRows];
  auto& operands = reinterpret_cast<Operands<T, true>&>(acc);
  const typename F::Order order(p.shape(), p.w.variant);
  const uint8_t* values =
      static_cast<const uint8_t*>(p.w.values) + tile.expert * order.value_axes().count();
  const int64_t first_scale = tile.expert * order.scale_axes().count();
  // A column past the last one repeats it, and is never stored.
  const Column mine = column_of(p, tile, threadIdx.x);
  const int n = min(mine.n, p.shape_n - 1);

  Prefetch<X, kTileRows, kTileK> next_x;
  std::conditional_t<kRowMajor, Prefetch<X, kTileColumns, kTileK>, SlicePrefetch<F>> next_w;
  const auto read = [&](int first_k) {
    next_x.read([&](int row, int k) { return row_span<X>(p, tile, row, first_k + k); });
    if constexpr (kRowMajor) {
      next_w.read([&](int in_tile, int k) -> Span<X> {
        const Column column = column_of(p, tile, in_tile);
        if (column.n >= p.shape_n) return {nullptr, 0};
        const int64_t byte = order.byte_index(column.half, column.n, first_k + k);
        return {reinterpret_cast<const X*>(values + byte), p.shape_k - first_k - k};
      });
    } else {
      next_w.slice = order.slice(values, mine.half, n, first_k);
      if constexpr (kMayHaveZeroPoints<F>)
        next_w.zero_point = order.zero_point(values, mine.half, n, first_k);
    }
  };

  float totals[kTileRows] = {};
  const int group_k = F::kQuantizesInput ? kScaleBlock : Groups<F>::inputs(p.w.variant);
  const int span = group_k ? group_k : p.shape_k;  // of one scale
  read(0);
  for (int first_k = 0; first_k < p.shape_k; first_k += span) {
    Mma<T, true> mma;
    for (int k = first_k; k < min(first_k + span, p.shape_k); k += kTileK) {
      next_x.write(operands.x);
      next_w.write(operands.w);
      __syncthreads();
      if (k + kTileK < p.shape_k) read(k + kTileK);
      mma.add(operands, tile.rows);
      __syncthreads();
    }
    mma.write(acc);
    if (F::kQuantizesInput && threadIdx.x < kTileRows) {
      const int64_t token = token_of(p, tile, min(int(threadIdx.x), tile.rows - 1));
      row_scales[threadIdx.x] = p.x_scales.at(token, first_k / kScaleBlock);
    }
    const float scale = F::factor(Groups<F>::load(
        p.w.scales, p.x.dtype, first_scale + order.scale_index(mine.half, n, first_k)));
    __syncthreads();
#pragma unroll
    for (int row = 0; row < kTileRows; ++row) {
      const float sum = acc[row][threadIdx.x];
      totals[row] = fmaf(F::kQuantizesInput ? sum * row_scales[row] : sum, scale, totals[row]);
    }
    __syncthreads();
  }
#pragma unroll
  for (int row = 0; row < kTileRows; ++row) acc[row][threadIdx.x] = totals[row];
}

template <class X, class F>
__global__ __launch_bounds__(kThreads) void quantized_gemm_kernel(const GemmParams p,
                                                                  const Tiling tiling) {
  using T = std::conditional_t<F::kQuantizesInput, half, Operand<X>>;
  static_assert(sizeof(Operands<T, true>) <= sizeof(Accumulators),
                "the accumulators take the operands' place");
  compute_tiles(p, tiling,
                [&](const Tile& tile, Accumulators& acc) { multiply<X, T, F>(p, tile, acc); });
}

}  // namespace

Status run_quantized_gemm(const GemmParams& params, const Gpu& gpu) {
  return with_quantized_format(params.w.format, [&](auto format) -> Status {
    using F = decltype(format);
    if constexpr (F::kQuantizesInput) {
      return launch_tiles(quantized_gemm_kernel<__nv_fp8_e4m3, F>, params, gpu);
    } else {
      if (!rows_aligned(params.w.values, 0))
        return {"grouped GEMM: weights in this format must start at a multiple of 16 bytes"};
      return with_type_for<F>(params.x.dtype, [&](auto type) {
        return launch_tiles(quantized_gemm_kernel<decltype(type), F>, params, gpu);
      });
    }
  });
}

}  // namespace paddle_moe::portable
