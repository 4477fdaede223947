// A cluster owns a tile of the logits, and each of its blocks a slice of the depth. One warp loads
// by TMA; each of up to four warpgroups multiplies 64 experts by the tile's tokens. A block then
// leaves its sums in the memory that held the operands, and adds up all blocks' for a few tokens.
//
// A cluster may own two tiles of the same tokens. Twin blocks then load half of those each, for
// both.
#include <algorithm>
#include <array>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <map>

#include "kernels/common/launch.cuh"
#include "kernels/gemm/sm90/barrier.cuh"
#include "kernels/gemm/sm90/tensor_maps.cuh"
#include "kernels/gemm/sm90/wgmma.cuh"
#include "kernels/routing/sm90/logits.cuh"
#include "kernels/routing/sm90/score.h"
#include "kernels/routing/sm90/shape.h"

namespace paddle_moe::sm90 {
namespace {

constexpr int kMostSlots = 14;
constexpr int kMostSharedBytes = 226 * 1024;

using Hint = cute::TMA::CacheHintSm90;

struct Params {
  CUtensorMap x, w;
  ScoreParams score;
  ScoreShape shape;
  int steps;  // of each block
  int slots;
  Hint x_hint;
};

struct Barriers {
  Barrier loaded[kMostSlots], freed[kMostSlots];
};
constexpr int kBarrierBytes = 1024;  // keeps the slots aligned
static_assert(sizeof(Barriers) <= kBarrierBytes);

// What a block works on. A cluster holds one tile's blocks, and then its twin's.
struct Work {
  int token, expert;  // the tile's first
  int split, twin;

  __device__ explicit Work(const Params& p) {
    const int tile = blockIdx.x / p.shape.splits, expert_tiles = p.shape.expert_tiles(p.score);
    token = tile / expert_tiles * p.shape.tokens;
    expert = tile % expert_tiles * p.shape.experts();
    split = blockIdx.x % p.shape.splits;
    twin = tile % p.shape.twins;
  }

  __device__ int k(const Params& p, int step) const { return (split * p.steps + step) * kLine; }
  __device__ int first_loaded_token(const Params& p) const { return twin * p.shape.tokens / 2; }
};

// Unlike a load, a prefetch into L2 is safe while the kernel before may still write.
__device__ void prefetch_operands(const Params& p, const Work& work) {
  constexpr int kTokenSteps = 3;
  const bool first_of_tokens = work.expert < p.shape.twins * p.shape.experts();
  for (int step = 0; step < p.slots; ++step) {
    const int k = work.k(p, step);
    if (first_of_tokens && step < kTokenSteps)
      cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&p.x, k, work.token + work.first_loaded_token(p));
    if (work.token == 0) cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&p.w, k, work.expert);
  }
}

__device__ void load_operands(const Params& p, const Work& work, Barriers& barriers,
                              uint8_t* slots) {
  const auto x_hint = static_cast<uint64_t>(p.x_hint);
  const int mine = work.first_loaded_token(p);
  const uint16_t both_twins = (1 | 1 << p.shape.splits) << work.split;
  Ring ring{p.slots};
  for (int step = 0; step < p.steps; ++step, ring.advance()) {
    uint8_t* w = slots + ring.index * p.shape.slot_bytes();
    uint8_t* x = w + (p.shape.experts() + mine) * kLineBytes;
    auto* loaded = reinterpret_cast<uint64_t*>(&barriers.loaded[ring.index]);
    const int k = work.k(p, step);
    wait(barriers.freed[ring.index], ring.parity ^ 1);
    barriers.loaded[ring.index].arrive_and_expect_tx(p.shape.slot_bytes());
    if (p.shape.twins == 2) {
      cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&p.x, loaded, both_twins, x_hint, x, k,
                                             work.token + mine);
    } else {
      cute::SM90_TMA_LOAD_2D::copy(&p.x, loaded, x_hint, x, k, work.token);
    }
    cute::SM90_TMA_LOAD_2D::copy(&p.w, loaded, static_cast<uint64_t>(Hint::EVICT_NORMAL), w, k,
                                 work.expert);
  }
}

template <class T, int kTokens>
__device__ void multiply(const Params& p, const Work& work, Barriers& barriers, uint8_t* slots,
                         int group, float (&sums)[kTokens / 2]) {
  Ring ring{p.slots};
  const int twin_block = work.split + (1 - work.twin) * p.shape.splits;
  const bool tells_twin = p.shape.twins == 2 && threadIdx.x % 128 == 32;
  for (float& sum : sums) sum = 0.f, cute::warpgroup_fence_operand(sum);
  __builtin_assume(p.steps > 0);
#pragma unroll 1
  for (int step = 0; step < p.steps; ++step, ring.advance()) {
    const uint32_t slot =
        cute::cast_smem_ptr_to_uint(slots) % (1 << 18) + ring.index * p.shape.slot_bytes();
    const uint32_t w = (slot + group * kWeightBoxBytes) / 16,
                   x = (slot + p.shape.experts() * kLineBytes) / 16;
    wait(barriers.loaded[ring.index], ring.parity);
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kLine / 16; ++k) {
      issue<Instruction<T, kTokens, gmma::Major::K>>(describe(w + 2 * k), describe(x + 2 * k), sums,
                                                     true, std::make_index_sequence<kTokens / 2>{});
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    if (step > 0 && threadIdx.x % 128 == 0) barriers.freed[ring.previous()].arrive();
    if (step > 0) barriers.freed[ring.previous()].arrive(twin_block, tells_twin);
  }
  cute::warpgroup_wait<0>();
  for (float& sum : sums) cute::warpgroup_fence_operand(sum);
}

// Makes this block's shared memory readable by the cluster. A full release would also wait for
// global memory, which takes 0.7 µs.
__device__ __forceinline__ void publish_shared_memory() {
#if CUDART_VERSION >= 12080
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cute::cluster_arrive_relaxed();
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
#else
  cute::cluster_sync();
#endif
}

__device__ __forceinline__ float4 read_from_block(int rank, const float* local) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), rank)));
  return v;
}

// Sums this block's share of the tile's tokens over the cluster, kBatch tokens a thread at a time.
template <int kSplits, int kBatch>
__device__ void sum_blocks(const Params& p, const Work& work, const float* sums) {
  const int token = work.token, rank = work.split;
  const int splits = p.shape.splits, tokens = min(p.shape.tokens, p.score.tokens - token);
  const int quads = p.shape.experts() / 4, stride = blockDim.x / quads;
  const int row = threadIdx.x / quads, column = threadIdx.x % quads * 4;
  const int end = row < stride ? tokens * (rank + 1) / splits : 0;
  for (int first = tokens * rank / splits + row; first < end; first += kBatch * stride) {
    float4 parts[kBatch][kSplits] = {};
#pragma unroll
    for (int i = 0, t = first; i < kBatch; ++i, t += stride) {
      const float* local = sums + t * p.shape.sum_stride() + column;
#pragma unroll
      for (int j = 0; j < kSplits; ++j) {
        if (t >= end || j >= splits) continue;
        parts[i][j] = j == rank ? *reinterpret_cast<const float4*>(local)
                                : read_from_block(work.twin * splits + j, local);
      }
    }
#pragma unroll
    for (int i = 0, t = first; i < kBatch; ++i, t += stride) {
      for (int j = 1; j < kSplits; ++j) add(parts[i][0], parts[i][j]);
      if (t < end) store_logits(p.score, token + t, work.expert + column, parts[i][0]);
    }
  }
}

template <class T, int kTokens>
__global__ __launch_bounds__(128 * (most_groups(kTokens) +
                                    1)) void many_tokens_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Barriers& barriers = *reinterpret_cast<Barriers*>(memory);
  uint8_t* slots = memory + kBarrierBytes;
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const Work work(p);
  const int math_warps = 4 * p.shape.groups;
  const bool loads = warp == math_warps && cute::elect_one_sync();

  if (loads) {
    for (int i = 0; i < p.slots; ++i)
      barriers.loaded[i].init(1), barriers.freed[i].init(p.shape.groups * p.shape.twins);
    cutlass::arch::fence_barrier_init();
    prefetch_operands(p, work);
  }
  __syncthreads();
  if (p.shape.twins == 2) cute::cluster_arrive_relaxed(), cute::cluster_wait();
  await_earlier_kernels();

  auto* staged = reinterpret_cast<float*>(slots);  // [kTokens,sum_stride()]
  if (warp < math_warps) {
    float sums[kTokens / 2];
    multiply<T, kTokens>(p, work, barriers, slots, warp / 4, sums);
    cutlass::arch::NamedBarrier::sync(32 * math_warps, 0u);  // the operands are no longer needed
    const int stride = p.shape.sum_stride();
    float* mine = staged + 2 * (lane % 4) * stride + 16 * warp + lane / 4;
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i)
      mine[(i / 4 * 8 + i % 2) * stride + i / 2 % 2 * 8] = sums[i];
  } else {
    if (loads) load_operands(p, work, barriers, slots);
    __syncwarp();
  }
  publish_shared_memory();
  if (p.shape.splits <= 2) {
    sum_blocks<2, 4>(p, work, staged);
  } else {
    sum_blocks<kMostSplits, 1>(p, work, staged);
  }
  cute::cluster_arrive_relaxed();  // no block may leave while another reads its memory
  cute::cluster_wait();
}

// A cluster must fit one of the chip's groups of SMs, whose sizes differ from card to card.
ResidentBlocks resident_blocks() {
  ResidentBlocks blocks{};
  const auto kernel = many_tokens_kernel<half, kMaxRows>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kHopperSharedBytes);
  for (unsigned splits = 1; splits <= kMostSplits; ++splits) {
    cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {splits, 1, 1};
    const cudaLaunchConfig_t config{dim3(splits), dim3(32), kMostSharedBytes, nullptr, &cluster, 1};
    int clusters = 0;
    cudaOccupancyMaxActiveClusters(&clusters, kernel, &config);
    blocks[splits] = std::max<int>(1, clusters * splits);
  }
  return blocks;
}

// The search takes microseconds, and a model's layers ask for the same sizes in a row.
ScoreShape shape_for(const ScoreParams& p) {
  struct Known {
    ResidentBlocks resident = resident_blocks();
    std::array<int, 3> sizes{};
    ScoreShape shape;
  };
  static thread_local std::map<int, Known> of_devices;
  int device = 0;
  cudaGetDevice(&device);
  Known& known = of_devices[device];
  if (const std::array sizes{p.tokens, p.hidden, p.experts}; sizes != known.sizes) {
    known.sizes = sizes;
    known.shape = choose_shape(p, known.resident);
  }
  return known.shape;
}

template <class T, int kTokens = kRowStep>
auto kernel_of(int tokens) {
  if constexpr (kTokens < kMaxRows) {
    if (tokens > kTokens) return kernel_of<T, kTokens + kRowStep>(tokens);
  }
  return many_tokens_kernel<T, kTokens>;
}

}  // namespace

Status score_many_tokens(const ScoreParams& score, const Gpu& gpu) {
  Params p{};
  p.score = score;
  p.shape = shape_for(score);
  const ScoreShape& shape = p.shape;
  p.steps = shape.steps(score);
  // Small tiles leave room for a second block, so that launches overlap and clusters always fit.
  const bool small = shape.slot_bytes() <= 24 * 1024;
  const int ring_bytes = small ? 110 * 1024 : kMostSharedBytes;
  p.slots = std::min({p.steps, kMostSlots, ring_bytes / shape.slot_bytes()});
  // An x that L2 could not keep anyway should not evict the weights.
  const bool streams =
      2ll * score.tokens * score.hidden > 40 << 20 && shape.expert_tiles(score) == shape.twins;
  p.x_hint = streams ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;
  if (!matrix_map(&p.x, score.x.data, score.tokens, score.hidden, shape.tokens / shape.twins) ||
      !matrix_map(&p.w, score.w.data, score.experts, score.hidden, shape.experts())) {
    return {"router GEMM: the driver refused a TMA descriptor"};
  }
  const size_t bytes = kBarrierBytes + std::max(p.slots * shape.slot_bytes(), shape.sum_bytes());
  const Grid grid{dim3(shape.blocks(score)), 128 * (shape.groups + 1), bytes, shape.cluster()};
  const auto kernel = score.x.dtype == DType::kFloat16 ? kernel_of<half>(shape.tokens)
                                                       : kernel_of<bfloat16>(shape.tokens);
  return launch("router GEMM", kernel, grid, gpu, p);
}

}  // namespace paddle_moe::sm90
