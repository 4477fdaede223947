// A warp takes a token. It writes every logit's gradient as if unchosen, then the chosen ones'.
#include "kernels/common/dtype.cuh"
#include "kernels/routing/route_grad.h"
#include "kernels/routing/softmax.cuh"

namespace paddle_moe {
namespace {

constexpr int kWarps = 4;

__global__ void route_grad_kernel(const RouteGradParams p) {
  const RouteOptions& options = p.options;
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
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
  const Scorer score = options.sigmoid ? Scorer{true} : warp_softmax(p.experts, logit);

  ChoiceSums sums;
  for (int k = lane; k < options.top_k; k += 32) {
    if (ids[k] < 0) continue;
    const float chosen = score(logit(ids[k]));
    sums.scores += chosen, sums.products += chosen * dweights[k];
  }
  sums = {warp_sum(sums.scores), warp_sum(sums.products)};
  for (int e = lane; e < p.experts; e += 32) write(e, sums.of_other(options, score(logit(e))));
  __syncwarp();
  for (int k = lane; k < options.top_k; k += 32) {
    if (ids[k] >= 0) write(ids[k], sums.of_chosen(options, score(logit(ids[k])), dweights[k]));
  }
}

}  // namespace

Status run(const RouteGradParams& p, const Gpu& gpu) {
  const Grid grid{dim3(ceil_div(p.tokens, kWarps)), 32 * kWarps};
  return launch("route gradient", route_grad_kernel, grid, gpu, p);
}

}  // namespace paddle_moe
