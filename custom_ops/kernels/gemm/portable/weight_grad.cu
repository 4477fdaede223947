// A block sums 64 columns of the sorted operand by 128 of the gathered one over an expert's rows.
#include <algorithm>

#include "kernels/common/launch.cuh"
#include "kernels/gemm/backends.h"
#include "kernels/gemm/portable/prefetch.cuh"

namespace paddle_moe::portable {
namespace {

struct Corner {
  int sorted, gathered;  // a tile's first column of each
};

template <class S, class G>
__device__ void multiply(const WeightGradParams& p, const Segment& segment, Corner corner,
                         Operands<Operand<S>, false>& operands, Accumulators& acc) {
  Prefetch<S, kTileK, kTileRows> next_sorted;
  Prefetch<G, kTileK, kTileColumns> next_gathered;
  const auto read = [&](int done) {
    next_sorted.read([&](int row, int column) -> Span<S> {
      if (row >= segment.count - done) return {nullptr, 0};
      column += corner.sorted;
      const int64_t at = int64_t{segment.start + done + row} * p.sorted_width + column;
      return {static_cast<const S*>(p.sorted.data) + at, p.sorted_width - column};
    });
    next_gathered.read([&](int row, int column) -> Span<G> {
      if (row >= segment.count - done) return {nullptr, 0};
      row += segment.start + done;
      column += corner.gathered;
      const int64_t at =
          int64_t{p.row_tokens ? p.row_tokens[row] : row} * p.gathered_width + column;
      return {static_cast<const G*>(p.gathered.data) + at, p.gathered_width - column};
    });
  };

  Mma<Operand<S>, false> mma;
  read(0);
  for (int left = segment.count; left > 0; left -= kTileK) {
    next_sorted.write_transposed(operands.x);
    next_gathered.write(operands.w);
    __syncthreads();
    if (left > kTileK) read(segment.count - left + kTileK);
    mma.add(operands, p.sorted_width - corner.sorted);
    __syncthreads();
  }
  mma.write(acc);
}

__device__ void finish(const WeightGradParams& p, int expert, Corner corner,
                       const Accumulators& acc) {
  for (int i = threadIdx.x; i < kTileRows * kTileColumns; i += kThreads) {
    const int row = p.sorted_first ? i / kTileColumns : i % kTileRows;
    const int column = p.sorted_first ? i % kTileColumns : i / kTileRows;
    const int64_t s = corner.sorted + row, g = corner.gathered + column;
    if (s >= p.sorted_width || g >= p.gathered_width) continue;
    const int64_t at = p.sorted_first ? s * p.gathered_width + g : g * p.sorted_width + s;
    store_or_add(p.out, expert * p.matrix_size() + at, acc[row][column], p.adds);
  }
}

// The grid is (blocks that share a matrix, experts).
template <class S, class G>
__global__ __launch_bounds__(kThreads) void weight_grad_kernel(const WeightGradParams p) {
  __shared__ __align__(32) Accumulators acc;
  auto& operands = reinterpret_cast<Operands<Operand<S>, false>&>(acc);
  static_assert(sizeof operands <= sizeof acc, "the accumulators take the operands' place");
  await_earlier_kernels();
  const Segment segment = p.segment(blockIdx.y);
  const int64_t across = ceil_div(p.gathered_width, kTileColumns);
  for (int64_t tile = blockIdx.x; tile / across * kTileRows < p.sorted_width; tile += gridDim.x) {
    const Corner corner{int(tile / across * kTileRows), int(tile % across * kTileColumns)};
    multiply<S, G>(p, segment, corner, operands, acc);
    __syncthreads();
    finish(p, segment.expert, corner, acc);
    __syncthreads();
  }
}

}  // namespace

Status run_weight_grad(const WeightGradParams& p, const Gpu& gpu) {
  const int64_t tiles =
      int64_t{ceil_div(p.sorted_width, kTileRows)} * ceil_div(p.gathered_width, kTileColumns);
  const Grid grid{dim3(std::min<int64_t>(tiles, 1 << 20), p.segments.experts), kThreads};
  return with_type(p.gathered.dtype, [&](auto type) {
    using G = decltype(type);
    const bool mixed = p.sorted.dtype != p.gathered.dtype;
    const auto kernel = mixed ? weight_grad_kernel<float, G> : weight_grad_kernel<G, G>;
    return launch("portable weight gradient", kernel, grid, gpu, p);
  });
}

}  // namespace paddle_moe::portable
