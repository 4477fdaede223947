// For few tokens, latency is everything.
//
// A cluster owns a few experts' logits, and each of its warps two adjacent lines of every 8192 of
// the depth. A warp has all its loads in flight at once, straight into mma fragments: a dot product
// does not mind the order of its terms, so a lane takes 16 adjacent bytes of both operands.
//
// A fragment has four lanes to a row, but loads are faster if eight lanes read a whole line. So
// those eight read from both their rows, and each keeps what it has read: of the line's first half
// its own row, and of the second half its neighbours'. The latter's sums change places at the end.
#include <algorithm>
#include <cute/arch/cluster_sm90.hpp>

#include "kernels/common/launch.cuh"
#include "kernels/common/prefetch.cuh"
#include "kernels/gemm/sm90/barrier.cuh"
#include "kernels/gemm/sm90/config.h"
#include "kernels/gemm/sm90/warp_mma.cuh"
#include "kernels/routing/sm90/logits.cuh"
#include "kernels/routing/sm90/score.h"

namespace paddle_moe::sm90 {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kCluster = 8;
constexpr int kWarpLines = 2;
constexpr int kWarpDepth = kWarpLines * kLine;

// An asynchronous store into block `rank`, which counts down its `inbox`. An ordinary store would
// need a cluster-wide fence. `target` and `inbox` are this block's copies.
__device__ __forceinline__ void send(float4 v, float4* target, Barrier& inbox, int rank) {
  const auto remote = [&](void* local) {
    return cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), rank);
  };
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, "
      "[%1];" ::"r"(remote(target)),
      "r"(remote(&inbox)), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
      : "memory");
}

template <class T>
__device__ void multiply(const uint4 (&x)[2], const uint4& w, float4& d) {
  using Mma = WarpMma<T>;
  Mma::fma(d.x, d.y, d.z, d.w, x[0].x, x[1].x, x[0].y, x[1].y, w.x, w.y, d.x, d.y, d.z, d.w);
  Mma::fma(d.x, d.y, d.z, d.w, x[0].z, x[1].z, x[0].w, x[1].w, w.z, w.w, d.x, d.y, d.z, d.w);
}

// A lane's part of one line of eight rows.
struct Lines {
  uint4 of_rows[2];  // the even and the odd one

  // Of the line's first half, or its second.
  __device__ __forceinline__ uint4 fragment(int second) const {
    const bool odd = threadIdx.x & 4;
    const uint4 &a = of_rows[second], &b = of_rows[1 - second];
    return {odd ? b.x : a.x, odd ? b.y : a.y, odd ? b.z : a.z, odd ? b.w : a.w};
  }
};

// From the eight rows that follow first_row + ahead. Those from end_row are zero.
template <class T>
__device__ __forceinline__ Lines read_lines(const void* matrix, int hidden, int first_row,
                                            int ahead, int end_row, int first_column) {
  const int lane = threadIdx.x % 32, row = first_row + lane / 8 * 2;
  Lines lines{};
#pragma unroll
  for (int odd = 0; odd < 2; ++odd) {
    const int column = first_column + 8 * (lane % 8 ^ 4 * odd);
    const T* first = static_cast<const T*>(matrix) + int64_t{row} * hidden + column;
    if (row + ahead + odd < end_row && column < hidden)
      lines.of_rows[odd] = *reinterpret_cast<const uint4*>(first + int64_t{ahead + odd} * hidden);
  }
  return lines;
}

// For sums whose rows and columns have both changed places in pairs.
__device__ __forceinline__ float4 swap_back(float4 sums) {
  const auto across = [](float sum) { return __shfl_xor_sync(kWholeWarp, sum, 4); };
  return {across(sums.y), across(sums.x), across(sums.w), across(sums.z)};
}

// The grid is (cluster, tiles of up to kExperts). A piece is one lane's part of a product of 16
// tokens by 8 experts.
template <class T, int kExperts>
__global__ __launch_bounds__(kThreads, 2) void few_tokens_kernel(const ScoreParams p,
                                                                 const int tile) {
  constexpr int kProducts = kExperts / 8, kPieces = 32 * kProducts, kShare = kPieces / kCluster;
  static_assert(kFewTokens == 16 && kPieces <= kThreads);
  __shared__ float4 of_warps[kWarps][kPieces], of_blocks[kCluster][kShare];
  __shared__ uint64_t inbox_word;
  Barrier& inbox = reinterpret_cast<Barrier&>(inbox_word);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, rank = blockIdx.x;
  const int first_expert = blockIdx.y * tile, end_expert = min(first_expert + tile, p.experts);

  const int first = (warp * kCluster + rank) * kWarpDepth;
  for (int n = 0; n < kProducts; ++n) {
    const int expert = first_expert + 8 * n + lane / 4, column = first + lane % 4 * kLine;
    if (expert < end_expert && column < min(p.hidden, first + kWarpDepth))
      prefetch_line(static_cast<const T*>(p.w.data) + int64_t{expert} * p.hidden + column);
  }
  if (threadIdx.x == 0) {
    inbox.init(1);
    inbox.arrive_and_expect_tx(sizeof of_blocks);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
  await_earlier_kernels();

  float4 sums[kProducts] = {};
#pragma unroll 1
  for (int start = first; start < p.hidden; start += kCluster * kWarps * kWarpDepth) {
    Lines w[kWarpLines][kProducts], x[kWarpLines][2];
#pragma unroll
    for (int line = 0, column = start; line < kWarpLines; ++line, column += kLine) {
      for (int n = 0; n < kProducts; ++n)
        w[line][n] = read_lines<T>(p.w.data, p.hidden, first_expert, 8 * n, end_expert, column);
      for (int i = 0; i < 2; ++i)
        x[line][i] = read_lines<T>(p.x.data, p.hidden, 0, 8 * i, p.tokens, column);
    }
    __syncwarp();  // or ptxas saves registers by moving loads behind products
    float4 swapped[kProducts] = {};
#pragma unroll
    for (int i = 0; i < 2 * kWarpLines; ++i) {
      const int line = i / 2, second = i % 2;
      const uint4 tokens[] = {x[line][0].fragment(second), x[line][1].fragment(second)};
      for (int n = 0; n < kProducts; ++n)
        multiply<T>(tokens, w[line][n].fragment(second), second ? swapped[n] : sums[n]);
    }
    for (int n = 0; n < kProducts; ++n) add(sums[n], swap_back(swapped[n]));
  }

  for (int n = 0; n < kProducts; ++n) of_warps[warp][32 * n + lane] = sums[n];
  __syncthreads();
  if (threadIdx.x < kPieces) {
    float4 sum = {};
    for (const auto& pieces : of_warps) add(sum, pieces[threadIdx.x]);
    send(sum, &of_blocks[rank][threadIdx.x % kShare], inbox, threadIdx.x / kShare);
  }
  if (threadIdx.x >= 4 * kShare) return;
  const int piece = rank * kShare + threadIdx.x / 4, part = threadIdx.x % 4;
  wait(inbox, 0);
  float sum = 0.f;
  for (const auto& pieces : of_blocks) sum += reinterpret_cast<const float*>(pieces)[threadIdx.x];
  const int expert = first_expert + piece / 32 * 8 + piece % 4 * 2 + part % 2;
  if (expert < end_expert) store_logit(p, piece % 32 / 4 + part / 2 * 8, expert, sum);
}

template <int kExperts>
Status launch_tiles(const ScoreParams& p, int tile, const Gpu& gpu) {
  const Grid grid{dim3(kCluster, ceil_div(p.experts, tile)), kThreads, 0, kCluster};
  const auto kernel = p.x.dtype == DType::kFloat16 ? few_tokens_kernel<half, kExperts>
                                                   : few_tokens_kernel<bfloat16, kExperts>;
  return launch("Hopper router GEMM for few tokens", kernel, grid, gpu, p, tile);
}

}  // namespace

// The fullest SM sets the time. So either every block has an SM of its own, or the tiles are as
// narrow as lets all blocks run at once, two to an SM.
Status score_few_tokens(const ScoreParams& p, const Gpu& gpu) {
  const int sms = std::max(gpu.sm_count * 9 / 10, kCluster);  // clusters cannot use every SM
  if (kCluster * ceil_div(p.experts, 16) <= sms) return launch_tiles<16>(p, 16, gpu);
  const int tile = std::min<int>(ceil_div(p.experts, 2 * sms / kCluster), 24);
  return tile <= 16 ? launch_tiles<16>(p, tile, gpu) : launch_tiles<24>(p, tile, gpu);
}

}  // namespace paddle_moe::sm90
