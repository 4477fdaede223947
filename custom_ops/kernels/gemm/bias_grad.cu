// A block sums 32 columns of one expert, and each of its warps every kWarps-th row.
#include "kernels/common/dtype.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/gemm/bias_grad.h"

namespace paddle_moe {
namespace {

constexpr int kWarps = 16;

template <class T>
__global__ void bias_grad_kernel(const BiasGradParams p) {
  __shared__ float of_warps[kWarps][32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int expert = blockIdx.y, column = blockIdx.x * 32 + lane;
  await_earlier_kernels();
  const int64_t start = p.segments.start(expert);
  const int64_t end = column < p.width ? start + p.segments.count(expert) : 0;
  float sum = 0.f;
#pragma unroll 8
  for (int64_t row = start + warp; row < end; row += kWarps) {
    const int64_t token = p.row_tokens ? p.row_tokens[row] : row;
    const float value = static_cast<const T*>(p.x.data)[token * p.width + column];
    sum = fmaf(p.row_weights ? p.row_weights[row] : 1.f, value, sum);
  }
  of_warps[warp][lane] = sum;
  __syncthreads();
  if (warp > 0 || column >= p.width) return;
  for (int w = 1; w < kWarps; ++w) sum += of_warps[w][lane];
  store(p.out, int64_t{expert} * p.width + column, sum);
}

}  // namespace

Status run(const BiasGradParams& p, const Gpu& gpu) {
  const Grid grid{dim3(ceil_div(p.width, 32), p.segments.experts), 32 * kWarps};
  return with_type(p.x.dtype, [&](auto type) {
    return launch("bias gradient", bias_grad_kernel<decltype(type)>, grid, gpu, p);
  });
}

}  // namespace paddle_moe
