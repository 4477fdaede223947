// out [M,N] = A · B + bias, as a sum of the products of the operands' bfloat16 terms.
//
// Tensor cores truncate their accumulators rather than round them, and over a long K that error
// would pile up. So where float32's accuracy is wanted, each few products begin at zero, and are
// then added in float32.
#include "kernels/arch/accumulators.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/gemm/backends.h"
#include "kernels/gemm/mixed/operand.cuh"

namespace paddle_moe::mixed {
namespace {

constexpr int kTileM = 64, kTileN = 128;
constexpr int kWarpM = kTileM / 2, kWarpN = kTileN / 2;

// Split s sums the s-th `split_k` of K into out[s]. Only the first adds the bias.
struct Params {
  Matrix a, b;
  int k, split_k;
  Floats bias;
  MutableFloats out;
};

using Accumulators = float[kWarpM / 16][kWarpN / 8][4];

// A warp's part of 16 values of K. Terms i and j give a product of order i + j. The smallest go
// first, and those below the last term of the more exact operand are left out.
template <class A, class B>
__device__ __forceinline__ void multiply(const typename A::Shared& shared_a,
                                         const typename B::Shared& shared_b, int m, int n, int k,
                                         Accumulators& acc) {
  constexpr int kOrders = A::kTerms > B::kTerms ? A::kTerms : B::kTerms, kParts = kWarpM / 16 * 2;
  constexpr bool kPromotes = kOrders == kExactTerms<float>;
  uint32_t a[kWarpM / 16][A::kTerms][4];
#pragma unroll
  for (int row = 0; row < kWarpM / 16; ++row)
    A::template read<false>(shared_a, m + 16 * row, k, a[row]);
#pragma unroll
  for (int column = 0; column < kWarpN / 16; ++column) {
    const auto sum = [&](int part) -> auto& { return acc[part / 2][2 * column + part % 2]; };
    uint32_t b[B::kTerms][4];
    B::template read<true>(shared_b, n + 16 * column, k, b);
    float parts[kParts][4] = {};
#pragma unroll
    for (int order = kOrders - 1; order >= 0; --order) {
#pragma unroll
      for (int i = 0; i < A::kTerms; ++i) {
        if (i > order || order - i >= B::kTerms) continue;
#pragma unroll
        for (int part = 0; part < kParts; ++part)
          warp_mma<bfloat16>(kPromotes ? parts[part] : sum(part), a[part / 2][i],
                             b[order - i] + part % 2 * 2);
      }
    }
#pragma unroll
    for (int i = 0; kPromotes && i < 4 * kParts; ++i) sum(i / 4)[i % 4] += parts[i / 4][i % 4];
  }
}

// A tile's results, on their way to whole rows of `out`. The padding spreads them over the banks.
using Results = float[kTileM][kTileN + 8];

__device__ __forceinline__ void store_results(const Accumulators& acc, int m, int n,
                                              Results& results) {
  m += threadIdx.x % 32 / 4, n += accumulator_column();
#pragma unroll
  for (int row = 0; row < kWarpM; row += 8) {
#pragma unroll
    for (int column = 0; column < kWarpN; column += 8) {
      const float* two = acc[row / 16][column / 8] + row / 8 % 2 * 2;
      reinterpret_cast<float2&>(results[m + row][n + column]) = {two[0], two[1]};
    }
  }
}

// A thread writes four adjacent columns of the tile at (m, n).
template <class Out>
__device__ void write(const Params& p, const Results& results, int m, int n) {
  static_assert(kTileN == 4 * 32);
  const int column = threadIdx.x % 32 * 4, columns = min(p.b.size - n - column, 4);
  float bias[4] = {};
  for (int i = 0; i < 4; ++i) {
    if (p.bias.data && blockIdx.y == 0 && i < columns) bias[i] = load(p.bias, n + column + i);
  }
  Out* out =
      static_cast<Out*>(p.out.data) + (int64_t{blockIdx.y} * p.a.size + m) * p.b.size + n + column;
#pragma unroll 2
  for (int row = threadIdx.x / 32; row < min(p.a.size - m, kTileM); row += kThreads / 32) {
    const auto acc = reinterpret_cast<const Pack<float, 4>&>(results[row][column]);
    Pack<Out, 4> four;
    for (int i = 0; i < 4; ++i) four.values[i] = acc.values[i] + bias[i];
    Out* target = out + int64_t{row} * p.b.size;
    if (columns == 4 && p.b.size % 4 == 0) {
      *reinterpret_cast<Pack<Out, 4>*>(target) = four;
    } else {
      for (int i = 0; i < 4; ++i) {
        if (i < columns) target[i] = four.values[i];
      }
    }
  }
}

// The grid is (tiles, splits). An SM has registers for three blocks, unless the terms are many.
template <class A, class B, class Out>
__global__ __launch_bounds__(kThreads,
                             A::kTerms + B::kTerms <= 4 ? 3 : 2) void gemm_kernel(const Params p) {
  __shared__ union {
    struct {
      typename A::Shared a;
      typename B::Shared b;
    } operands;
    Results results;
  } shared;
  auto& [shared_a, shared_b] = shared.operands;
  const int n_tiles = ceil_div(p.b.size, kTileN), first_k = blockIdx.y * p.split_k;
  const int m = blockIdx.x / n_tiles * kTileM, n = blockIdx.x % n_tiles * kTileN;
  const int warp = threadIdx.x / 32, warp_m = warp / 2 * kWarpM, warp_n = warp % 2 * kWarpN;
  const bool has_work = warp_m < p.a.size - m && warp_n < p.b.size - n;
  A a(p.a, p.k, m, first_k);
  B b(p.b, p.k, n, first_k);
  await_earlier_kernels();

  Accumulators acc = {};
  int k_left = min(p.split_k, p.k - first_k);
  a.load(k_left), b.load(k_left);
#pragma unroll 1
  while (k_left > 0) {
    a.store(shared_a), b.store(shared_b);
    __syncthreads();
    k_left -= kTileK;
    a.load(k_left), b.load(k_left);
#pragma unroll 1
    for (int k = 0; has_work && k < kTileK; k += 16)
      multiply<A, B>(shared_a, shared_b, warp_m, warp_n, k, acc);
    __syncthreads();
  }
  store_results(acc, warp_m, warp_n, shared.results);
  __syncthreads();
  if (p.out.dtype == DType::kFloat32) return write<float>(p, shared.results, m, n);
  write<Out>(p, shared.results, m, n);
}

Status launch_tiles(void (*kernel)(Params), const Params& p, int splits, const Gpu& gpu) {
  const dim3 blocks(int64_t{ceil_div(p.a.size, kTileM)} * ceil_div(p.b.size, kTileN), splits);
  return launch("mixed GEMM", kernel, {blocks, kThreads}, gpu, p);
}

template <class T>
constexpr auto kLogits = gemm_kernel<Operand<T, kTileM, true>, Operand<float, kTileN, true>, T>;

// The result has 11 bits at most, so 16 of each operand are plenty.
template <class T>
constexpr auto kInputGradient =
    gemm_kernel<Operand<float, kTileM, true, 2>, Operand<float, kTileN, false, 2>, T>;

template <class T>
constexpr auto kWeightGradient =
    gemm_kernel<Operand<float, kTileM, false>, Operand<T, kTileN, false>, float>;

}  // namespace

Status run_gemm(const GemmParams& p, const Gpu& gpu) {
  const bool is_half = (p.w.transposed ? p.x.dtype : p.out.dtype) == DType::kFloat16;
  const auto kernel = p.w.transposed ? (is_half ? kLogits<half> : kLogits<bfloat16>)
                                     : (is_half ? kInputGradient<half> : kInputGradient<bfloat16>);
  const Params params{{p.x.data, p.segments.rows},
                      {p.w.values, p.shape_n},
                      p.shape_k,
                      p.split_k ? p.split_k : p.shape_k,
                      p.bias,
                      p.out};
  return launch_tiles(kernel, params, p.segments.experts, gpu);
}

Status run_weight_grad(const WeightGradParams& p, const Gpu& gpu) {
  const auto kernel =
      p.gathered.dtype == DType::kFloat16 ? kWeightGradient<half> : kWeightGradient<bfloat16>;
  const Params params{{p.sorted.data, p.sorted_width},
                      {p.gathered.data, p.gathered_width},
                      p.segments.rows,
                      p.split_rows,
                      {},
                      p.out};
  return launch_tiles(kernel, params, p.segments.experts, gpu);
}

}  // namespace paddle_moe::mixed
