#include <algorithm>

#include "kernels/routing/route.cuh"
#include "kernels/routing/route_grad.h"

namespace paddle_moe {
namespace {

__global__ void route_kernel(const RouteParams p) {
  extern __shared__ uint32_t shared_keys[];
  const int warp = threadIdx.x / 32;
  const int64_t token = int64_t{blockIdx.x} * (blockDim.x / 32) + warp;
  await_earlier_kernels();
  if (token < p.tokens) route_token(p, token, shared_keys + warp * p.keys());
}

constexpr int kGradWarps = 4;

// A warp takes a token. It first writes each logit's gradient as if its expert were not chosen, and
// then overwrites those of the chosen experts.
__global__ void route_grad_kernel(const RouteGradParams p) {
  const RouteOptions& options = p.options;
  const int64_t token = int64_t{blockIdx.x} * kGradWarps + threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  await_earlier_kernels();
  if (token >= p.tokens) return;
  const int32_t* ids = p.expert_ids + token * options.top_k;
  const float* dweights = p.dweights + token * options.top_k;
  const auto logit = [&](int e) { return load(p.logits, token * p.experts + e); };
  const auto write = [&](int e, float value) {
    const int64_t at = token * p.experts + e;
    store(p.out, at, p.addend ? value + p.addend[at] : value);
  };
  const Scorer score = warp_scorer(options.function, p.experts, logit);

  ChoiceSums sums;
  for (int k = lane; k < options.top_k; k += 32) {
    if (ids[k] < 0) continue;
    const float chosen = score(logit(ids[k]));
    sums.scores += chosen, sums.weighted_grads += chosen * dweights[k];
  }
  sums = {warp_sum(sums.scores), warp_sum(sums.weighted_grads)};
  for (int e = lane; e < p.experts; e += 32) write(e, sums.of_other(options, score(logit(e))));
  __syncwarp();
  for (int k = lane; k < options.top_k; k += 32) {
    if (ids[k] >= 0) write(ids[k], sums.of_chosen(options, score(logit(ids[k])), ids, dweights, k));
  }
}

}  // namespace

Status run(const RouteParams& params, const Gpu& gpu) {
  const int warp_bytes = params.keys() * sizeof(uint32_t);
  const int warps = std::min(4, 48 * 1024 / warp_bytes);
  const Grid grid{dim3(ceil_div(params.tokens, warps)), 32 * warps, size_t(warps) * warp_bytes};
  return launch("route", route_kernel, grid, gpu, params);
}

Status run(const RouteGradParams& p, const Gpu& gpu) {
  const Grid grid{dim3(ceil_div(p.tokens, kGradWarps)), 32 * kGradWarps};
  return launch("route gradient", route_grad_kernel, grid, gpu, p);
}

}  // namespace paddle_moe
