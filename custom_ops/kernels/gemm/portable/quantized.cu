// The portable GEMM on quantised weights. Codes are widened on their way to shared memory, which is
// exact; the scales then apply in float32, to the sums of each block of the depth.
#include "kernels/gemm/portable/portable.h"
#include "kernels/gemm/portable/tile.cuh"

namespace paddle_moe::portable {
namespace {

static_assert(kThreads == kTileColumns, "a thread loads and scales one column");

// kDepthStep integer codes of one feature. They lie in four runs of words, one for each pair of
// adjacent inputs in eight.
template <Format kFormat>
class IntegerPrefetch {
  static constexpr int kBits = kFormat == Format::kInt4 ? 4 : 8;
  using Words = Pack<uint32_t, kBits / 2>;

 public:
  // `bit` is that of the first code.
  __device__ void read(const uint8_t* values, int64_t bit) {
    const uint8_t* first_word = values + bit / 32 * 4;
    shift_ = bit % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      runs_[i] = *reinterpret_cast<const Words*>(first_word + offset(2 * i) / 8);
    }
  }

  template <class T, int kStride>
  __device__ void write(T (&shared)[kTileColumns][kStride]) const {
#pragma unroll
    for (int first = 0; first < kTileK; first += kPack) {
      Pack<T, kPack> converted;
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const int bit = offset(first + i) - offset(i / 2 * 2);
        const uint32_t word = runs_[i / 2].values[bit / 32] << (32 - kBits - shift_ - bit % 32);
        converted.values[i] = static_cast<T>(float(static_cast<int>(word) >> (32 - kBits)));
      }
      *reinterpret_cast<Pack<T, kPack>*>(&shared[threadIdx.x][first]) = converted;
    }
  }

 private:
  // In bits, from the step's first code.
  __device__ static int offset(int k) { return KernelOrder{kFormat, kTileK, 1, 1}.bit(0, 0, k); }

  Words runs_[4];
  int shift_;
};

// T is what shared memory holds.
template <class X, class T, Format kFormat>
__device__ void multiply(const GemmParams& p, const Tile& tile, Accumulators& acc) {
  constexpr bool kFp8 = kFormat == Format::kFp8;
  __shared__ float row_scales[kTileRows];
  auto& operands = reinterpret_cast<Operands<T, true>&>(acc);
  const KernelOrder order{kFormat, p.shape_k, p.shape_n, p.halves()};
  const uint8_t* values = static_cast<const uint8_t*>(p.w.data) + tile.expert * order.bytes();
  const float* scales = p.w_scales + tile.expert * order.scales();
  // A column past the features repeats the last, and is never stored.
  const Column mine = column_of(p, tile, threadIdx.x);
  const int n = min(mine.n, p.shape_n - 1);

  Prefetch<X, kTileRows, kTileK> next_x;
  std::conditional_t<kFp8, Prefetch<X, kTileColumns, kTileK>, IntegerPrefetch<kFormat>> next_w;
  const auto read = [&](int first_k) {
    next_x.read([&](int row, int k) { return row_span<X>(p, tile, row, first_k + k); });
    if constexpr (kFp8) {
      next_w.read([&](int in_tile, int k) -> Span<X> {
        const Column column = column_of(p, tile, in_tile);
        if (column.n >= p.shape_n) return {nullptr, 0};
        const int64_t byte = order.bit(column.half, column.n, first_k + k) / 8;
        return {reinterpret_cast<const X*>(values + byte), p.shape_k - first_k - k};
      });
    } else {
      next_w.read(values, order.bit(mine.half, n, first_k));
    }
  };

  float totals[kTileRows] = {};
  const int span = kFormat == Format::kInt8 ? p.shape_k : kScaleBlock;  // of one scale
  read(0);
  for (int first_k = 0; first_k < p.shape_k; first_k += span) {
    Product<T, true> product;
    for (int k = first_k; k < min(first_k + span, p.shape_k); k += kTileK) {
      next_x.write(operands.x);
      next_w.write(operands.w);
      __syncthreads();
      if (k + kTileK < p.shape_k) read(k + kTileK);
      product.add(operands, tile.rows);
      __syncthreads();
    }
    product.write(acc);
    if (kFp8 && threadIdx.x < kTileRows) {
      const int64_t token = token_of(p, tile, min(int(threadIdx.x), tile.rows - 1));
      row_scales[threadIdx.x] = p.x_scales[token * order.blocks() + first_k / kScaleBlock];
    }
    const float scale = scales[order.scale_index(mine.half, n, first_k)];
    __syncthreads();
#pragma unroll
    for (int row = 0; row < kTileRows; ++row) {
      const float sum = acc[row][threadIdx.x];
      totals[row] = fmaf(kFp8 ? sum * row_scales[row] : sum, scale, totals[row]);
    }
    __syncthreads();
  }
#pragma unroll
  for (int row = 0; row < kTileRows; ++row) acc[row][threadIdx.x] = totals[row];
}

template <class X, Format kFormat>
__global__ __launch_bounds__(kThreads) void quantized_gemm_kernel(const GemmParams p,
                                                                  const Tiling tiling) {
  using T = std::conditional_t<kFormat == Format::kFp8, half, Operand<X>>;
  static_assert(sizeof(Operands<T, true>) <= sizeof(Accumulators),
                "the sums take the operands' place");
  compute_tiles(p, tiling, [&](const Tile& tile, Accumulators& acc) {
    multiply<X, T, kFormat>(p, tile, acc);
  });
}

}  // namespace

Status run_quantized(const GemmParams& params, const Gpu& gpu) {
  if (params.format == Format::kFp8) {
    return launch_tiles(quantized_gemm_kernel<__nv_fp8_e4m3, Format::kFp8>, params, gpu);
  }
  if (!rows_aligned(params.w.data, 0)) {
    return {"grouped GEMM: int8 and int4 weights must start at a multiple of 16 bytes"};
  }
  return with_type(params.x.dtype, [&](auto type) {
    using X = decltype(type);
    const auto kernel = params.format == Format::kInt8 ? quantized_gemm_kernel<X, Format::kInt8>
                                                       : quantized_gemm_kernel<X, Format::kInt4>;
    return launch_tiles(kernel, params, gpu);
  });
}

}  // namespace paddle_moe::portable
