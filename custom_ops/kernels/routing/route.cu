#include <algorithm>

#include "kernels/routing/route.cuh"

namespace paddle_moe {
namespace {

__global__ void route_kernel(const RouteParams p) {
  extern __shared__ uint32_t shared_keys[];
  const int warp = threadIdx.x / 32;
  const int64_t token = int64_t{blockIdx.x} * (blockDim.x / 32) + warp;
  await_earlier_kernels();
  if (token < p.tokens) route_token(p, token, shared_keys + warp * p.keys());
}

}  // namespace

Status run(const RouteParams& params, const Gpu& gpu) {
  const int warp_bytes = params.keys() * sizeof(uint32_t);
  const int warps = std::min(4, 48 * 1024 / warp_bytes);
  const Grid grid{dim3(ceil_div(params.tokens, warps)), 32 * warps, size_t(warps) * warp_bytes};
  return launch("route", route_kernel, grid, gpu, params);
}

}  // namespace paddle_moe
