// A warp takes one part of one row.
#include "kernels/common/dtype.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/gemm/activation_grad.h"

namespace paddle_moe {
namespace {

constexpr int kWarps = 4;
constexpr int kLaneColumns = kDotColumns / 32;

template <class T>
__global__ void activation_grad_kernel(const ActivationGradParams p) {
  const int64_t warp = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  const int64_t row = warp / p.dot_parts(), part = warp % p.dot_parts();
  const int first = part * kDotColumns + threadIdx.x % 32, up = p.columns() - p.shape_n;
  await_earlier_kernels();
  if (row >= p.rows) return;

  // Everything is read first, because the outputs may be the inputs.
  T gates[kLaneColumns], ups[kLaneColumns], grads[kLaneColumns];
  for (int i = 0; i < kLaneColumns; ++i) {
    const int n = min(first + 32 * i, p.shape_n - 1);
    const T* z = static_cast<const T*>(p.z.data) + row * p.columns() + n;
    gates[i] = z[0], ups[i] = z[up];
    grads[i] = static_cast<const T*>(p.g)[row * p.shape_n + n];
  }
  __syncwarp();
  const float weight = p.row_weights ? p.row_weights[row] : 1.f;
  float dot = 0.f;
  with_activation(p.activation, [&](auto function) {
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) {
      const int n = first + 32 * i;
      if (n >= p.shape_n) break;
      const Slopes at = function.slopes(gates[i], ups[i]);
      const float g = grads[i];
      T* dz = static_cast<T*>(p.dz) + row * p.columns() + n;
      dz[0] = weight * g * at.by_x;
      if (function.kGated) dz[up] = weight * g * at.by_up;
      if (p.y) static_cast<T*>(p.y)[row * p.shape_n + n] = weight * at.value;
      dot += g * at.value;
    }
  });
  dot = warp_sum(dot);
  if (p.dots && threadIdx.x % 32 == 0) p.dots[part * p.rows + row] = dot;
}

}  // namespace

Status run(const ActivationGradParams& p, const Gpu& gpu) {
  const Grid grid{dim3(ceil_div(int64_t{p.rows} * p.dot_parts(), kWarps)), 32 * kWarps};
  return with_type(p.z.dtype, [&](auto type) {
    return launch("activation gradient", activation_grad_kernel<decltype(type)>, grid, gpu, p);
  });
}

}  // namespace paddle_moe
