// The GEMMs that have an adapter's rank as one size: a projection, and an adapter's gradient. They
// read a wide operand once and do little with it, so memory is their limit on any card from sm_80.
//
// A tile is 128 of the wide operand's rows or columns, on the MMA's M side, by up to 64 of the
// rank. Each warp multiplies 16 of the 128.
#include "kernels/common/terms.cuh"
#include "kernels/formats/sm80.cuh"
#include "kernels/gemm/backends.h"
#include "kernels/gemm/operand_copy.cuh"
#include "kernels/gemm/scheduler.cuh"

namespace paddle_moe::low_rank {
namespace {

using namespace sm80;

constexpr int kTileM = 128, kWideBoxes = kTileM / kLine;
constexpr int kStages = 3, kStageBytes = (kWideBoxes + 1) * kBoxBytes;
// Tiles are short, so where a third block fits, it hides more latency than a fourth stage would.
#if __CUDA_ARCH__ >= 900
constexpr int kBlocksPerSm = 3;
#else
constexpr int kBlocksPerSm = 2;
#endif

using Accumulators = float[kLine / 8][4];

__device__ __forceinline__ int warp_m() { return threadIdx.x / 32 * 16; }

template <class T, bool kWideIsKMajor, bool kNarrowIsKMajor>
__device__ __forceinline__ void multiply_step(uint32_t stage, int rank, Accumulators& acc) {
  const uint32_t narrow = stage + kWideBoxes * kBoxBytes;
#pragma unroll
  for (int k = 0; k < kLine; k += 16) {
    uint32_t a[4], b[4];
    load_matrices<!kWideIsKMajor>(
        stage + (kWideIsKMajor
                     ? lane_offset<true>(warp_m(), k / 8)
                     : lane_offset<false>(warp_m() / kLine * kLine + k, warp_m() % kLine / 8)),
        a);
#pragma unroll
    for (int n = 0; n < kLine; n += 16) {
      if (n >= rank) break;
      load_matrices<!kNarrowIsKMajor>(
          narrow + (kNarrowIsKMajor ? lane_offset<false>(n, k / 8) : lane_offset<true>(k, n / 8)),
          b);
      warp_mma<T>(acc[n / 8], a, b), warp_mma<T>(acc[n / 8 + 1], a, b + 2);
    }
  }
}

// Calls write(m, n, two) with each of the thread's results, at n and n + 1 of the tile's `rank`.
template <class T, bool kWideIsKMajor, bool kNarrowIsKMajor, class Wide, class Narrow, class Write>
__device__ __forceinline__ void multiply(Wide wide, Narrow narrow, int shape_k, int rank,
                                         Write&& write) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(kLineBytes) uint8_t bytes[];
  const auto stage = [&](int step) { return shared_address(bytes) + step % kStages * kStageBytes; };
  const int steps = ceil_div(shape_k, kLine);
  const auto load = [&](int step) {
    if (step < steps) wide.load(stage(step)), narrow.load(stage(step) + kWideBoxes * kBoxBytes);
    commit_copies();
  };
  for (int step = 0; step < kStages - 1; ++step) load(step);
  Accumulators acc = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    await_copies<kStages - 2>();
    __syncthreads();
    load(step + kStages - 1);
    multiply_step<T, kWideIsKMajor, kNarrowIsKMajor>(stage(step), rank, acc);
  }
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kLine / 4; ++i) {
    const int n = i / 2 * 8 + lane % 4 * 2;
    if (n < rank) write(warp_m() + i % 2 * 8 + lane / 4, n, acc[i / 2] + i % 2 * 2);
  }
#endif
}

template <class T, bool kTransposed>
__device__ __forceinline__ void project(const GemmParams& p, const Tile& tile) {
  const int first_n = tile.n_tile * kLine, rank = min(p.shape_n - first_n, kLine);
  const int row_bytes = p.shape_k * kElementBytes;
  const KMajorCopy<kTileM> x(p.x.data, row_bytes, 0, row_bytes, [&](int row) {
    if (row >= tile.rows) return -1;
    return p.row_tokens ? p.row_tokens[tile.first_row + row] : tile.first_row + row;
  });
  const T* values = static_cast<const T*>(p.w.values) + tile.expert * p.columns() * p.shape_k;
  const auto w = [&] {
    if constexpr (kTransposed) {
      return KMajorCopy<kLine>(values, row_bytes, 0, row_bytes,
                               [&](int n) { return n < rank ? first_n + n : -1; });
    } else {
      return OperandCopy<1>({values, p.shape_n}, first_n, p.shape_n, {0, 0, p.shape_k});
    }
  }();
  T* out = static_cast<T*>(p.out.data) + int64_t{tile.first_row} * p.shape_n + first_n;
  multiply<T, true, kTransposed>(x, w, p.shape_k, rank, [&](int row, int n, const float* two) {
    if (row < tile.rows)
      *reinterpret_cast<uint32_t*>(out + int64_t{row} * p.shape_n + n) =
          pack<T>(p.scale * two[0], p.scale * two[1]);
  });
}

template <class T>
__device__ __forceinline__ void sum_rows(const WeightGradParams& p, const Segment& rows, int tile) {
  const int m_tiles = ceil_div(p.gathered_width, kTileM);
  const int first_m = tile % m_tiles * kTileM, first_n = tile / m_tiles * kLine;
  const OperandCopy<kWideBoxes> wide({p.gathered.data, p.gathered_width, p.row_tokens}, first_m,
                                     p.gathered_width, rows);
  const OperandCopy<1> narrow({p.sorted.data, p.sorted_width}, first_n, p.sorted_width, rows);
  const int64_t m_stride = p.sorted_first ? 1 : p.sorted_width,
                n_stride = p.sorted_first ? p.gathered_width : 1;
  const int64_t first = rows.expert * p.matrix_size() + first_m * m_stride + first_n * n_stride;
  const int rank = min(p.sorted_width - first_n, kLine);
  multiply<T, false, false>(wide, narrow, rows.count, rank, [&](int m, int n, const float* two) {
    for (int i = 0; i < 2 && first_m + m < p.gathered_width; ++i)
      store_or_add(p.out, first + m * m_stride + (n + i) * n_stride, two[i], p.adds);
  });
}

template <class T, bool kTransposed>
__global__ __launch_bounds__(kThreads, kBlocksPerSm) void projection_kernel(const GemmParams p,
                                                                            const Tiling tiling) {
  await_earlier_kernels();
  const Tile tile = Scheduler().find(p.segments, tiling, blockIdx.x);
  if (tile.expert >= 0) project<T, kTransposed>(p, tile);
}

// The grid is (blocks of an expert, experts). An expert's first `projectors` blocks share the tiles
// of the projection, and each other has a tile of the gradient. They run side by side, so the wide
// operand comes from memory only once.
template <class T, bool kTransposed>
__global__ __launch_bounds__(kThreads, kBlocksPerSm) void gradient_kernel(const AdapterGradParams p,
                                                                          const Tiling tiling,
                                                                          const int projectors) {
  await_earlier_kernels();
  const Segment rows = p.grad.segment(blockIdx.y);
  const int block = blockIdx.x;
  if (block >= projectors) return sum_rows<T>(p.grad, rows, block - projectors);
  for (int index = block; index < tiling.tiles(rows.count); index += projectors) {
    project<T, kTransposed>(p.projection, tiling.tile(rows.expert, rows.start, rows.count, index));
    __syncthreads();
  }
}

Tiling tiling_of(const GemmParams& p) { return {kTileM, 16, ceil_div(p.shape_n, kLine)}; }

}  // namespace

Status run_projection(const GemmParams& p, const Gpu& gpu) {
  const Tiling tiling = tiling_of(p);
  const Grid grid{dim3(tiling.most_tiles(p.segments.rows, p.segments.experts)), kThreads,
                  kStages * kStageBytes};
  return with_half_type(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    const auto kernel = p.w.transposed ? projection_kernel<T, true> : projection_kernel<T, false>;
    return launch("low-rank GEMM", kernel, grid, gpu, p, tiling);
  });
}

Status run_adapter_grad(const AdapterGradParams& p, const Gpu& gpu) {
  const Tiling tiling = tiling_of(p.projection);
  // Twice the mean leaves few experts whose blocks must take a second tile.
  const int projectors =
      tiling.tiles(lesser<int64_t>(2ll * p.grad.segments.mean_rows() + 1, p.grad.segments.rows));
  const int tiles = ceil_div(p.grad.gathered_width, kTileM) * ceil_div(p.grad.sorted_width, kLine);
  const Grid grid{dim3(projectors + tiles, p.grad.segments.experts), kThreads,
                  kStages * kStageBytes};
  return with_half_type(p.grad.sorted.dtype, [&](auto type) {
    using T = decltype(type);
    const auto kernel =
        p.projection.w.transposed ? gradient_kernel<T, true> : gradient_kernel<T, false>;
    return launch("low-rank weight gradient", kernel, grid, gpu, p, tiling, projectors);
  });
}

}  // namespace paddle_moe::low_rank
