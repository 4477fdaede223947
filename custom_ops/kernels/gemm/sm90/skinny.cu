// The router's product for few tokens, where latency is everything.
//
// A cluster owns a small tile of the logits, and each of its warps every so-manyth line of the
// depth. A warp has all its loads in flight at once, straight into mma fragments: a dot product
// does not mind the order of its terms, so a lane takes 16 adjacent bytes of both operands.
// The warps' sums then meet in shared memory, in a fixed order.
#include <cooperative_groups.h>

#include <algorithm>
#include <cute/arch/mma_sm80.hpp>

#include "kernels/common/dtype.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/gemm/sm90/sm90.h"

namespace paddle_moe::sm90 {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kLargestCluster = 8;
constexpr int kLine = 64;   // elements
constexpr int kChunk = 32;  // what the four lanes of a row load at once

template <class T>
__device__ void multiply(const uint4& w_low, const uint4& w_high, const uint4& x, float (&d)[4]) {
  using Mma = std::conditional_t<std::is_same_v<T, half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                 cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  Mma::fma(d[0], d[1], d[2], d[3], w_low.x, w_high.x, w_low.y, w_high.y, x.x, x.y, d[0], d[1], d[2],
           d[3]);
  Mma::fma(d[0], d[1], d[2], d[3], w_low.z, w_high.z, w_low.w, w_high.w, x.z, x.w, d[0], d[1], d[2],
           d[3]);
}

// The grid is (cluster, expert tiles, token tiles).
template <class T, int kExperts, int kTokens, int kLines>
__global__ __launch_bounds__(kThreads) void skinny_kernel(const ScoreParams p, const int prefetch) {
  constexpr int kOutputs = kExperts * kTokens, kChunks = kLines * kLine / kChunk;
  __shared__ float of_warps[kWarps][kTokens][kExperts + 4];
  __shared__ float of_blocks[kOutputs];  // [cluster, this block's share of the outputs]
  const auto cluster = cooperative_groups::this_cluster();
  const int warp = threadIdx.x / 32, lane_row = threadIdx.x % 32 / 4, lane_part = threadIdx.x % 4;
  const int first_expert = blockIdx.y * kExperts, first_token = blockIdx.z * kTokens;
  const int first_line = blockIdx.x * kWarps + warp, line_step = gridDim.x * kWarps;
  const int lines = ceil_div(p.hidden, kLine);
  const T *w = static_cast<const T*>(p.w.data), *x = static_cast<const T*>(p.x.data);

  if (prefetch == 2) asm volatile("griddepcontrol.launch_dependents;");
  // Unlike a load, a prefetch into L2 is safe while the kernel before may still write.
  for (int i = threadIdx.x % 32; prefetch && blockIdx.z == 0 && i < kExperts * kLines; i += 32) {
    const int64_t expert = first_expert + i % kExperts,
                  line = first_line + i / kExperts * line_step;
    if (expert < p.experts && line < lines) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(w + expert * p.hidden + line * kLine));
    }
  }
  asm volatile("barrier.cluster.arrive.relaxed.aligned;");
  await_earlier_kernels();

  const auto read = [&](const T* matrix, int64_t row, int rows, int line, int chunk) {
    const int k = (line + chunk / 2 * line_step) * kLine + chunk % 2 * kChunk + 8 * lane_part;
    const bool inside = row + lane_row < rows && k < p.hidden;
    return inside ? *reinterpret_cast<const uint4*>(matrix + (row + lane_row) * p.hidden + k)
                  : uint4{};
  };
  float sums[kExperts / 16][kTokens / 8][4] = {};
  for (int line = first_line; line < lines; line += kLines * line_step) {
    uint4 weights[kChunks][kExperts / 8], tokens[kChunks][kTokens / 8];
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      for (int i = 0; i < kExperts / 8; ++i)
        weights[c][i] = read(w, first_expert + 8 * i, p.experts, line, c);
      for (int j = 0; j < kTokens / 8; ++j)
        tokens[c][j] = read(x, first_token + 8 * j, p.tokens, line, c);
    }
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      for (int i = 0; i < kExperts / 16; ++i) {
        for (int j = 0; j < kTokens / 8; ++j) {
          multiply<T>(weights[c][2 * i], weights[c][2 * i + 1], tokens[c][j], sums[i][j]);
        }
      }
    }
  }

  for (int i = 0; i < kExperts / 16; ++i) {
    for (int j = 0; j < kTokens / 8; ++j) {
      for (int v = 0; v < 4; ++v) {
        of_warps[warp][8 * j + 2 * lane_part + v % 2][16 * i + lane_row + v / 2 * 8] =
            sums[i][j][v];
      }
    }
  }
  __syncthreads();
  asm volatile(
      "barrier.cluster.wait.aligned;");  // every block has started, so it can be written to
  const int share = kOutputs / gridDim.x;
  for (int i = threadIdx.x; i < kOutputs; i += kThreads) {
    float sum = 0.f;
    for (int each = 0; each < kWarps; ++each) sum += of_warps[each][i / kExperts][i % kExperts];
    cluster.map_shared_rank(of_blocks, i / share)[blockIdx.x * share + i % share] = sum;
  }
  cluster.sync();
  for (int i = threadIdx.x; i < share; i += kThreads) {
    const int output = blockIdx.x * share + i, expert = first_expert + output % kExperts;
    const int64_t token = first_token + output / kExperts;
    if (token >= p.tokens || expert >= p.experts) continue;
    float sum = p.bias.data ? load(p.bias, expert) : 0.f;
    for (int block = 0; block < gridDim.x; ++block) sum += of_blocks[block * share + i];
    store(p.logits, token * p.experts + expert, sum);
  }
}

int knob(const char* name, int fallback) { return getenv(name) ? atoi(getenv(name)) : fallback; }

template <int kExperts, int kTokens, int kLines>
Status launch_skinny(const ScoreParams& p, const Gpu& gpu) {
  const int expert_tiles = ceil_div(p.experts, kExperts), token_tiles = ceil_div(p.tokens, kTokens);
  int cluster = kLargestCluster;
  while (cluster > 1 && (cluster / 2 * kWarps * kLine >= p.hidden ||
                         cluster * expert_tiles * token_tiles > 2 * gpu.sm_count))
    cluster /= 2;
  cluster = knob("X_CLUSTER", cluster);
  const Grid grid{dim3(cluster, expert_tiles, token_tiles), kThreads, 0, cluster};
  const auto kernel = p.x.dtype == DType::kFloat16
                          ? skinny_kernel<half, kExperts, kTokens, kLines>
                          : skinny_kernel<bfloat16, kExperts, kTokens, kLines>;
  return launch("router GEMM", kernel, grid, gpu, p, knob("X_PREFETCH", 1));
}

}  // namespace

bool can_run_skinny(const ScoreParams& p) {
  return p.tokens <= knob("X_SKINNY", 256) && p.experts <= 1 << 16 &&
         p.x.dtype != DType::kFloat32 && p.w.dtype == p.x.dtype &&
         rows_aligned(p.x.data, 2 * p.hidden) && rows_aligned(p.w.data, 0);
}

Status run_skinny(const ScoreParams& p, const Gpu& gpu) {
  switch (knob("X_TILE", p.tokens <= 8 ? 0 : p.tokens <= 16 ? 1 : p.tokens <= 64 ? 2 : 3)) {
    case 0:
      return launch_skinny<16, 8, 2>(p, gpu);
    case 1:
      return launch_skinny<16, 16, 2>(p, gpu);
    case 2:
      return launch_skinny<32, 16, 2>(p, gpu);
    case 3:
      return launch_skinny<32, 32, 1>(p, gpu);
    case 4:
      return launch_skinny<32, 32, 2>(p, gpu);
    default:
      return launch_skinny<16, 16, 4>(p, gpu);
  }
}

}  // namespace paddle_moe::sm90
