// The first launch: it zeroes the counters, and does what each token needs by itself.
#include <algorithm>

#include "kernels/decode/params.h"
#include "kernels/formats/quantized_rows.cuh"
#include "kernels/routing/route.cuh"

namespace paddle_moe::decode {
namespace {

constexpr int kThreads = 128;
constexpr int kSlab = kThreads * kLaneValues;

// The grid is (tokens, jobs).
enum Job { kRoute, kGate, kQuantize };

// The whole block fetches the token's logits at once, where one warp would take 32 at a time.
__device__ void route(RouteParams p, float* memory) {
  const int token = blockIdx.x;
  float *logits = memory, *bias = memory + p.experts;
#pragma unroll 4
  for (int e = threadIdx.x; e < p.experts; e += kThreads) {
    logits[e] = static_cast<const float*>(p.logits.data)[token * p.experts + e];
  }
  for (int e = threadIdx.x; p.selection_bias.data && e < p.experts; e += kThreads) {
    bias[e] = load(p.selection_bias, e);
  }
  __syncthreads();
  p.logits = {logits};
  if (p.selection_bias.data) p.selection_bias = {bias};
  p.mask = p.mask.from(token);
  if (p.given_ids.data) p.given_ids = p.given_ids.from(token * p.options.top_k);
  p.weights += token * p.options.top_k, p.expert_ids += token * p.options.top_k;
  if (threadIdx.x < 32) route_token(p, 0, reinterpret_cast<uint32_t*>(bias + p.experts));
}

template <class T, class Gate>
__device__ void score_gate(const PrepareParams& p, const T* x, float* of_warps) {
  float sum = 0.f;
#pragma unroll 4
  for (int column = threadIdx.x * 8; column < p.hidden; column += kThreads * 8) {
    const auto token = *reinterpret_cast<const Pack<T, 8>*>(x + column);
    const auto gate = *reinterpret_cast<const Pack<Gate, 8>*>(
        static_cast<const Gate*>(p.shared_gate.data) + column);
    for (int i = 0; i < 8; ++i) sum = fmaf(token.values[i], gate.values[i], sum);
  }
  sum = warp_sum(sum);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x == 0)
    p.gate_logits[blockIdx.x] = of_warps[0] + of_warps[1] + of_warps[2] + of_warps[3];
}

template <class T>
__device__ void quantize(const PrepareParams& p, const T* x, int column) {
  quantize_block(LaneValues<T>::read(x, column, p.hidden), p.quantized_x.is_ue8m0)
      .write(p.quantized_x, blockIdx.x, column, p.hidden);
}

template <class T>
__global__ __launch_bounds__(kThreads, 8) void prepare_kernel(const PrepareParams p) {
  extern __shared__ float memory[];
  const T* x = static_cast<const T*>(p.x.data) + int64_t{blockIdx.x} * p.hidden;
  let_next_kernel_start();  // That kernel reads nothing before its own wait.
  await_earlier_kernels();
  const int block = blockIdx.y * gridDim.x + blockIdx.x;
  for (int i = block * kThreads + threadIdx.x; i < p.zeroed_size;
       i += gridDim.x * gridDim.y * kThreads) {
    p.zeroed[i] = {};
  }
  if (blockIdx.x >= p.tokens) return;
  if (blockIdx.y == kRoute) {
    if (p.route.logits.data) route(p.route, memory);
  } else if (blockIdx.y >= kQuantize) {
    quantize(p, x, (blockIdx.y - kQuantize) * kSlab + threadIdx.x * kLaneValues);
  } else if (p.shared_gate.data) {
    p.shared_gate.dtype == DType::kFloat32 ? score_gate<T, float>(p, x, memory)
                                           : score_gate<T, T>(p, x, memory);
  }
}

}  // namespace

Status launch_prepare(const PrepareParams& p, const Gpu& gpu) {
  const bool routes = p.route.logits.data;
  const int jobs = p.quantized_x.values ? kQuantize + ceil_div(p.hidden, kSlab)
                                        : 1 + (p.shared_gate.data ? kGate : kRoute);
  const int zeroing_blocks = std::min(ceil_div(p.zeroed_size, jobs * kThreads), gpu.sm_count);
  const int words = std::max(routes ? 2 * p.route.experts + p.route.keys() : 0, kThreads / 32);
  const Grid grid{dim3(std::max(routes || jobs > 1 ? p.tokens : 1, zeroing_blocks), jobs), kThreads,
                  words * sizeof(float)};
  const auto kernel =
      p.x.dtype == DType::kFloat16 ? prepare_kernel<half> : prepare_kernel<bfloat16>;
  return launch("decode", kernel, grid, gpu, p);
}

}  // namespace paddle_moe::decode
