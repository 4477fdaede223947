// With few tokens, only latency matters.
//
// A cluster owns the logits of a few experts. Each of its warps owns 256 adjacent bytes in every 16
// KB of their weights. A warp issues all its loads at once, straight into the MMA's operand
// registers. The order of a dot product's terms is free, so a lane takes 8 adjacent values of both
// operands.
//
// An MMA operand gives a row to four lanes, but loads are faster if eight lanes read a whole line.
// So eight lanes read both of their two rows together, and each lane keeps what it has read. In the
// line's first half that is its own row, and in the second half it is its neighbours' row. The
// accumulators of the second half are swapped back at the end.
#include <algorithm>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "kernels/arch/sm80/instructions.cuh"
#include "kernels/arch/sm90/barrier.cuh"
#include "kernels/arch/sm90/layout.h"
#include "kernels/common/l2.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/terms.cuh"
#include "kernels/routing/sm90/score.h"
#include "kernels/routing/sm90/split_k.cuh"

namespace paddle_moe::sm90 {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kCluster = 8;

// Eight adjacent values, as they lie in memory.
template <class T>
using Eight = Pack<uint32_t, 2 * sizeof(T)>;

template <class T>
__device__ void mma(const Eight<T> (&x)[2], const Eight<T>& w, float4& d) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    warp_mma<T>(&d.x, {x[0].values[i], x[1].values[i], x[0].values[i + 1], x[1].values[i + 1]},
                w.values + i);
  }
}

// TF32 holds either kind of x exactly, and two of its terms hold 23 bits of a float32 weight.
template <class T>
__device__ void mma(const Eight<T> (&x)[2], const Eight<float>& w, float4& d) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 tokens[] = {unpack<T>(x[0].values[i]), unpack<T>(x[1].values[i])};
    uint32_t terms[2][2];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const uint32_t weight = w.values[2 * i + j];
      terms[1][j] = (weight + 0x1000) & 0xffffe000;  // rounded to 11 bits
      terms[0][j] = __float_as_uint(__uint_as_float(weight) - __uint_as_float(terms[1][j]));
    }
    for (const auto& term : terms) {
      cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(
          d.x, d.y, d.z, d.w, __float_as_uint(tokens[0].x), __float_as_uint(tokens[1].x),
          __float_as_uint(tokens[0].y), __float_as_uint(tokens[1].y), term[0], term[1], d.x, d.y,
          d.z, d.w);
    }
  }
}

// A lane's part of kLine values of eight rows.
template <class T>
struct Lines {
  Eight<T> of_rows[2];  // the even and the odd one

  // The MMA operand for the line's first half, or for its second.
  __device__ __forceinline__ Eight<T> operand(int second) const {
    const bool odd = threadIdx.x & 4;
    Eight<T> chosen;
#pragma unroll
    for (int i = 0; i < 2 * sizeof(T); ++i)
      chosen.values[i] = odd ? of_rows[1 - second].values[i] : of_rows[second].values[i];
    return chosen;
  }
};

// Reads eight rows, starting at first_row + ahead. Rows from end_row on read as zero.
template <class T>
__device__ __forceinline__ Lines<T> read_lines(const void* matrix, int hidden, int first_row,
                                               int ahead, int end_row, int first_column) {
  const int lane = threadIdx.x % 32, row = first_row + lane / 8 * 2;
  Lines<T> lines{};
#pragma unroll
  for (int odd = 0; odd < 2; ++odd) {
    const int column = first_column + 8 * (lane % 8 ^ 4 * odd);
    const T* first = static_cast<const T*>(matrix) + int64_t{row} * hidden + column;
    if (row + ahead + odd < end_row && column < hidden)
      lines.of_rows[odd] =
          *reinterpret_cast<const Eight<T>*>(first + int64_t{ahead + odd} * hidden);
  }
  return lines;
}

// For accumulators whose rows and columns have both changed places in pairs.
__device__ __forceinline__ float4 swap_back(float4 acc) {
  const auto across = [](float sum) { return __shfl_xor_sync(kWholeWarp, sum, 4); };
  return {across(acc.y), across(acc.x), across(acc.w), across(acc.z)};
}

__device__ __forceinline__ void store_logit(const ScoreParams& p, int64_t token, int expert,
                                            float sum) {
  if (token >= p.tokens || expert >= p.experts) return;
  store(p.logits, token * p.experts + expert, p.bias.data ? sum + load(p.bias, expert) : sum);
}

// The grid is (cluster, tiles of up to kExperts). A fragment is one lane's four accumulators of an
// MMA of 16 tokens by 8 experts.
template <class T, class W, int kExperts>
__global__ __launch_bounds__(kThreads, 2) void few_tokens_kernel(const ScoreParams p,
                                                                 const int tile) {
  constexpr int kMmaTiles = kExperts / 8, kFragments = 32 * kMmaTiles,
                kShare = kFragments / kCluster;
  constexpr int kWarpK = 2 * kLineBytes / sizeof(W), kWarpLines = kWarpK / kLine;
  static_assert(kFewTokens == 16 && kFragments <= kThreads);
  __shared__ float4 of_warps[kWarps][kFragments], of_blocks[kCluster][kShare];
  __shared__ uint64_t inbox_word;
  Barrier& inbox = reinterpret_cast<Barrier&>(inbox_word);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, rank = blockIdx.x;
  const int first_expert = blockIdx.y * tile, end_expert = min(first_expert + tile, p.experts);

  const int first = (warp * kCluster + rank) * kWarpK;
  for (int n = 0; n < kMmaTiles; ++n) {
    const int expert = first_expert + 8 * n + lane / 4, column = first + lane % 4 * kWarpK / 2;
    if (expert < end_expert && column < min(p.hidden, first + kWarpK))
      prefetch_line(static_cast<const W*>(p.w.data) + int64_t{expert} * p.hidden + column);
  }
  if (threadIdx.x == 0) {
    inbox.init(1);
    inbox.arrive_and_expect_tx(sizeof of_blocks);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
  await_earlier_kernels();

  float4 acc[kMmaTiles] = {};
#pragma unroll 1
  for (int start = first; start < p.hidden; start += kCluster * kWarps * kWarpK) {
    Lines<W> w[kWarpLines][kMmaTiles];
    Lines<T> x[kWarpLines][2];
#pragma unroll
    for (int line = 0, column = start; line < kWarpLines; ++line, column += kLine) {
      for (int n = 0; n < kMmaTiles; ++n)
        w[line][n] = read_lines<W>(p.w.data, p.hidden, first_expert, 8 * n, end_expert, column);
      for (int i = 0; i < 2; ++i)
        x[line][i] = read_lines<T>(p.x.data, p.hidden, 0, 8 * i, p.tokens, column);
    }
    __syncwarp();  // Without this, ptxas saves registers by moving loads after the MMAs.
    float4 swapped[kMmaTiles] = {};
#pragma unroll
    for (int i = 0; i < 2 * kWarpLines; ++i) {
      const int line = i / 2, second = i % 2;
      const Eight<T> tokens[] = {x[line][0].operand(second), x[line][1].operand(second)};
      for (int n = 0; n < kMmaTiles; ++n)
        mma<T>(tokens, w[line][n].operand(second), second ? swapped[n] : acc[n]);
    }
    for (int n = 0; n < kMmaTiles; ++n) add(acc[n], swap_back(swapped[n]));
  }

  for (int n = 0; n < kMmaTiles; ++n) of_warps[warp][32 * n + lane] = acc[n];
  __syncthreads();
  if (threadIdx.x < kFragments) {
    float4 sum = {};
    for (const auto& fragments : of_warps) add(sum, fragments[threadIdx.x]);
    const int owner = threadIdx.x / kShare;
    send(sum, in_block(owner, &of_blocks[rank][threadIdx.x % kShare]), in_block(owner, &inbox));
  }
  if (threadIdx.x >= 4 * kShare) return;
  const int fragment = rank * kShare + threadIdx.x / 4, part = threadIdx.x % 4;
  wait(inbox, 0);
  float sum = 0.f;
  for (const auto& fragments : of_blocks)
    sum += reinterpret_cast<const float*>(fragments)[threadIdx.x];
  const int expert = first_expert + fragment / 32 * 8 + fragment % 4 * 2 + part % 2;
  if (expert < end_expert) store_logit(p, fragment % 32 / 4 + part / 2 * 8, expert, sum);
}

template <class T, int kExperts>
auto kernel_for(DType weights) {
  return weights == DType::kFloat32 ? few_tokens_kernel<T, float, kExperts>
                                    : few_tokens_kernel<T, T, kExperts>;
}

template <int kExperts>
Status launch_tiles(const ScoreParams& p, int tile, const Gpu& gpu) {
  const Grid grid{dim3(kCluster, ceil_div(p.experts, tile)), kThreads, 0, kCluster};
  const auto kernel = p.x.dtype == DType::kFloat16 ? kernel_for<half, kExperts>(p.w.dtype)
                                                   : kernel_for<bfloat16, kExperts>(p.w.dtype);
  return launch("Hopper router GEMM for few tokens", kernel, grid, gpu, p, tile);
}

}  // namespace

// The SM with the most work sets the time. So each block gets an SM of its own if there are enough.
// Otherwise the tiles are the narrowest with which all blocks run at once, two on each SM.
Status score_few_tokens(const ScoreParams& p, const Gpu& gpu) {
  const int sms = std::max(gpu.sm_count * 9 / 10, kCluster);  // clusters cannot use every SM
  if (kCluster * ceil_div(p.experts, 16) <= sms) return launch_tiles<16>(p, 16, gpu);
  const int tile = std::min<int>(ceil_div(p.experts, 2 * sms / kCluster), 24);
  return tile <= 16 ? launch_tiles<16>(p, tile, gpu) : launch_tiles<24>(p, tile, gpu);
}

}  // namespace paddle_moe::sm90
