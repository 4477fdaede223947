#include "kernels/common/dtype.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/rows/pair_grad.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 256;

// A pair has a thread, or with a bias a warp.
template <int kLanes>
__global__ void pair_grad_kernel(const PairGradParams p) {
  const int64_t pair = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kLanes;
  const int lane = threadIdx.x % kLanes;
  await_earlier_kernels();
  if (pair >= p.pairs) return;
  const int row = p.row(pair);
  float sum = 0.f;
  for (int64_t part = lane; row >= 0 && part < p.parts; part += kLanes)
    sum += p.dots[part * p.rows + row];
  if (kLanes > 1 && row >= 0) {
    const int64_t token = pair / p.top_k, expert = p.expert_ids[pair];
#pragma unroll 4
    for (int i = lane; i < p.width; i += kLanes)
      sum += load(p.dy, token * p.width + i) * load(p.b_out, expert * p.width + i);
    sum = warp_sum(sum);
  }
  if (lane == 0) store(p.out, pair, sum);
}

}  // namespace

Status run(const PairGradParams& p, const Gpu& gpu) {
  const bool bias = p.b_out.data;
  const Grid grid{dim3(ceil_div(p.pairs, bias ? kThreads / 32 : kThreads)), kThreads};
  return launch("routing weights' gradient", bias ? pair_grad_kernel<32> : pair_grad_kernel<1>,
                grid, gpu, p);
}

}  // namespace paddle_moe
