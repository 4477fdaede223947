#include "kernels/common/warp.cuh"
#include "kernels/routing/histogram.cuh"
#include "kernels/routing/load.h"

namespace paddle_moe {
namespace {

constexpr int kThreads = 256;
constexpr int kPairsPerBlock = 8 * kThreads;

__global__ void count_load_kernel(const CountLoadParams p) {
  extern __shared__ int bins[];
  const int64_t begin = int64_t{blockIdx.x} * kPairsPerBlock;
  const int64_t end = lesser<int64_t>(begin + kPairsPerBlock, p.pairs);
  auto* load = reinterpret_cast<unsigned long long*>(p.load);  // atomicAdd has no signed form
  await_earlier_kernels();
  count_pairs(
      p.expert_ids, begin, end, p.experts, bins, [](int) { return true; },
      [&](int expert, unsigned long long count) { atomicAdd(&load[expert], count); });
}

// One warp, in which a lane reads and writes only its own experts.
__global__ void balance_kernel(const BalanceParams p) {
  await_earlier_kernels();
  int64_t total = 0;
  for (int e = threadIdx.x; e < p.experts; e += 32) total += p.load[e];
  total = warp_reduce(total, [](int64_t a, int64_t b) { return a + b; });
  for (int e = threadIdx.x; e < p.experts; e += 32) {
    p.selection_bias[e] += p.rate * bias_direction(p.load[e], total, p.experts);
    p.load[e] = 0;
  }
}

}  // namespace

Status run(const CountLoadParams& params, const Gpu& gpu) {
  const Grid grid{dim3(ceil_div(params.pairs, kPairsPerBlock)), kThreads,
                  params.experts * sizeof(int)};
  return launch("counting the load", count_load_kernel, grid, gpu, params);
}

Status run(const BalanceParams& params, const Gpu& gpu) {
  return launch("balancing the bias", balance_kernel, {dim3(1), 32}, gpu, params);
}

}  // namespace paddle_moe
