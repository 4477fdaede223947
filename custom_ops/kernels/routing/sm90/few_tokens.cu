// For few tokens, latency is everything.
//
// A cluster owns a few experts' logits, and each of its warps a few adjacent lines of the
// depth at a time. A warp has all its loads in flight at once, straight into mma fragments: a dot
// product does not mind the order of its terms, so a lane takes 16 adjacent bytes of both operands.
#include <cute/arch/cluster_sm90.hpp>

#include "kernels/common/launch.cuh"
#include "kernels/common/prefetch.cuh"
#include "kernels/gemm/sm90/barrier.cuh"
#include "kernels/gemm/sm90/warp_mma.cuh"
#include "kernels/routing/sm90/logits.cuh"
#include "kernels/routing/sm90/score.h"

namespace paddle_moe::sm90 {
namespace {

constexpr int kCluster = 8;
constexpr int kChunk = 32;  // of the depth: what the four lanes of a row load at once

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

// The grid is (cluster, expert tiles). A piece is one lane's part of a product of 16 tokens by 8
// experts.
template <class T, int kExperts, int kWarps, int kChunks>
__global__ __launch_bounds__(32 * kWarps, 2) void few_tokens_kernel(const ScoreParams p) {
  constexpr int kProducts = kExperts / 8, kPieces = 32 * kProducts, kShare = kPieces / kCluster;
  static_assert(kFewTokens == 16 && kPieces <= 32 * kWarps);
  constexpr int kWarpDepth = kChunks * kChunk;
  __shared__ float4 of_warps[kWarps][kPieces], of_blocks[kCluster][kShare];
  __shared__ uint64_t inbox_word;
  Barrier& inbox = reinterpret_cast<Barrier&>(inbox_word);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, rank = blockIdx.x;
  const int first_expert = blockIdx.y * kExperts;

  const auto row = [&](Floats matrix, int index, int rows) {
    return index < rows ? static_cast<const T*>(matrix.data) + int64_t{index} * p.hidden : nullptr;
  };
  const T *w[kProducts], *x[2];
  for (int n = 0; n < kProducts; ++n) w[n] = row(p.w, first_expert + 8 * n + lane / 4, p.experts);
  for (int i = 0; i < 2; ++i) x[i] = row(p.x, 8 * i + lane / 4, p.tokens);

  const int first = (warp * kCluster + rank) * kWarpDepth;
  for (const T* weights : w) {
    for (int k = first + lane % 4 * 64; weights && k < min(p.hidden, first + kWarpDepth);
         k += 4 * 64)
      prefetch_line(weights + k);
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
  for (int start = first; start < p.hidden; start += kCluster * kWarps * kWarpDepth) {
    uint4 weights[kChunks][kProducts], tokens[kChunks][2];
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const int k = start + c * kChunk + 8 * (lane % 4);
      const auto read = [&](const T* line) {
        return line && k < p.hidden ? *reinterpret_cast<const uint4*>(line + k) : uint4{};
      };
      for (int n = 0; n < kProducts; ++n) weights[c][n] = read(w[n]);
      for (int i = 0; i < 2; ++i) tokens[c][i] = read(x[i]);
    }
    __syncwarp();  // or ptxas saves registers by moving loads behind products
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      for (int n = 0; n < kProducts; ++n) multiply<T>(tokens[c], weights[c][n], sums[n]);
    }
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
  store_logit(p, piece % 32 / 4 + part / 2 * 8,
              first_expert + piece / 32 * 8 + piece % 4 * 2 + part % 2, sum);
}

template <int kExperts, int kWarps = 8, int kChunks = 4>
Status launch_tiles(const ScoreParams& p, const Gpu& gpu) {
  const Grid grid{dim3(kCluster, ceil_div(p.experts, kExperts)), 32 * kWarps, 0, kCluster};
  const auto kernel = p.x.dtype == DType::kFloat16
                          ? few_tokens_kernel<half, kExperts, kWarps, kChunks>
                          : few_tokens_kernel<bfloat16, kExperts, kWarps, kChunks>;
  return launch("router GEMM", kernel, grid, gpu, p);
}

}  // namespace

// Narrow tiles use more SMs. Wide ones win where only they let every block have an SM of its own,
// and where even two narrow blocks on each SM would not hold all the clusters. The widest reads x
// least often, which pays only when x is large.
Status score_few_tokens(const ScoreParams& p, const Gpu& gpu) {
  const auto blocks = [&](int tile) { return kCluster * ceil_div(p.experts, tile); };
  const int alone = gpu.sm_count * 9 / 10;  // clusters cannot use every SM
  if (p.tokens > 8 && blocks(24) > alone && blocks(32) <= alone)
    return launch_tiles<32, 4, 7>(p, gpu);
  const bool wide = (blocks(16) > alone && blocks(24) <= alone) || blocks(16) > 2 * alone;
  return wide ? launch_tiles<24>(p, gpu) : launch_tiles<16>(p, gpu);
}

}  // namespace paddle_moe::sm90
