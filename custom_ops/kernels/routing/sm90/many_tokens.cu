// A cluster owns a tile of the logits, and each of its blocks a slice of K. In a block, one
// producer warp loads by TMA. Each of up to four consumer warpgroups multiplies 64 experts by the
// tile's tokens (swap-AB). The blocks then add up their accumulators (split_k.cuh).
//
// A cluster may own several tiles of the same tokens. The blocks that have the same slice of K are
// then peers: they take turns to load the tokens, and multicast them to each other.
#include <algorithm>
#include <array>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <map>

#include "kernels/arch/sm80/instructions.cuh"
#include "kernels/arch/sm90/barrier.cuh"
#include "kernels/arch/sm90/tma.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/routing/sm90/float_weights.cuh"
#include "kernels/routing/sm90/score.h"
#include "kernels/routing/sm90/split_k.cuh"

namespace paddle_moe::sm90 {
namespace {

struct Params {
  CUtensorMap x, w;
  ScoreParams score;
  ScoreShape shape;
  int steps;  // of each block
  int stages;
  uint64_t x_hint;
};

struct Barriers {
  Barrier full[kMostStages], empty[kMostStages], received;
};
constexpr int kBarrierBytes = 1024;  // keeps the stages aligned
static_assert(sizeof(Barriers) <= kBarrierBytes);

// What a block works on. A cluster holds the splits of its first tile, then those of the next.
struct Work {
  int token, expert;  // the tile's first
  int split, peer;

  __device__ explicit Work(const Params& p) {
    const int tile = blockIdx.x / p.shape.splits, expert_tiles = p.shape.expert_tiles(p.score);
    token = tile / expert_tiles * p.shape.tokens;
    expert = tile % expert_tiles * p.shape.experts();
    split = blockIdx.x % p.shape.splits;
    peer = tile % p.shape.multicast;
  }

  __device__ int k(const Params& p, int step) const { return (split * p.steps + step) * kLine; }
  __device__ int rank_of_peer(const Params& p, int which) const {
    return which * p.shape.splits + split;
  }
};

// The TMA descriptors count 2-byte elements, so a step loads two lines of float32 weights.
template <class W>
constexpr int kWeightLines = sizeof(W) / kElementBytes;

// Unlike a load, a prefetch into L2 is safe while the kernel before may still write.
template <class W>
__device__ void prefetch_operands(const Params& p, const Work& work) {
  constexpr int kTokenSteps = 3;
  for (int step = 0; step < p.stages; ++step) {
    const int k = work.k(p, step);
    if (work.expert == 0 && step < kTokenSteps)
      cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&p.x, k, work.token);
    for (int line = 0; work.token == 0 && line < kWeightLines<W>; ++line)
      cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&p.w, k * kWeightLines<W> + line * kLine, work.expert);
  }
}

template <class W>
__device__ void produce(const Params& p, const Work& work, Barriers& barriers, uint8_t* stages) {
  const uint64_t x_hint = p.x_hint;
  uint16_t peers = 0;
  for (int peer = 0; peer < p.shape.multicast; ++peer) peers |= 1 << work.rank_of_peer(p, peer);
  PipelineState state{p.stages}, turn{p.shape.multicast};
  for (int step = 0; step < p.steps; ++step, state.advance(), turn.advance()) {
    uint8_t* w = stages + state.index * p.shape.stage_bytes();
    uint8_t* x = w + kWeightLines<W> * p.shape.experts() * kLineBytes;
    auto* full = reinterpret_cast<uint64_t*>(&barriers.full[state.index]);
    const int k = work.k(p, step);
    wait(barriers.empty[state.index], state.parity ^ 1);
    barriers.full[state.index].arrive_and_expect_tx(p.shape.stage_bytes());
    if (p.shape.multicast == 1) {
      cute::SM90_TMA_LOAD_2D::copy(&p.x, full, x_hint, x, k, work.token);
    } else if (turn.index == work.peer) {
      cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&p.x, full, peers, x_hint, x, k, work.token);
    }
    for (int line = 0; line < kWeightLines<W>; ++line) {
      cute::SM90_TMA_LOAD_2D::copy(&p.w, full, kEvictNormal,
                                   w + line * p.shape.experts() * kLineBytes,
                                   k * kWeightLines<W> + line * kLine, work.expert);
    }
  }
}

__device__ uint32_t stage_address(const Params& p, const uint8_t* stages,
                                  const PipelineState& state) {
  return shared_address(stages) % (1 << 18) + state.index * p.shape.stage_bytes();
}

template <class T, int kTokens>
__device__ void consume(const Params& p, const Work& work, Barriers& barriers, uint8_t* stages,
                        int consumer, float (&acc)[kTokens / 2]) {
  PipelineState state{p.stages};
  const int peer = threadIdx.x / 32 % kMostMulticast, peer_block = work.rank_of_peer(p, peer);
  const bool signals_peer = peer < p.shape.multicast && threadIdx.x % 32 == 0;
  for (float& sum : acc) sum = 0.f, cute::warpgroup_fence_operand(sum);
  __builtin_assume(p.steps > 0);
#pragma unroll 1
  for (int step = 0; step < p.steps; ++step, state.advance()) {
    const uint32_t stage = stage_address(p, stages, state);
    const uint32_t w = (stage + consumer * kBoxBytes) / 16,
                   x = (stage + p.shape.experts() * kLineBytes) / 16;
    wait(barriers.full[state.index], state.parity);
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kLine / 16; ++k) {
      issue<Instruction<T, kTokens, gmma::Major::K>>(describe(w + k * kAlongLine),
                                                     describe(x + k * kAlongLine), acc, true,
                                                     std::make_index_sequence<kTokens / 2>{});
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    if (step > 0) barriers.empty[state.previous()].arrive(peer_block, signals_peer);
  }
  cute::warpgroup_wait<0>();
  fence_accumulators(acc);
}

// Every thread reads weights from the stage itself, so every thread arrives at its empty barrier.
template <class T, int kTokens>
__device__ void consume_floats(const Params& p, Barriers& barriers, uint8_t* stages, int consumer,
                               float (&acc)[kTokens / 2]) {
  PipelineState state{p.stages};
  const int line_bytes = p.shape.experts() * kLineBytes;
  for (float& sum : acc) sum = 0.f;
#pragma unroll 1
  for (int step = 0; step < p.steps; ++step, state.advance()) {
    const uint8_t* w = stages + state.index * p.shape.stage_bytes() + consumer * kBoxBytes;
    const uint32_t x = stage_address(p, stages, state) + 2 * line_bytes;
    wait(barriers.full[state.index], state.parity);
#pragma unroll
    for (int line = 0; line < 2; ++line)
      mma_float_line<T, kTokens>(w + line * line_bytes, x + line * kLineFloats * sizeof(T), acc);
    barriers.empty[state.index].arrive();
  }
}

// `expert` is the first of the thread's two.
template <int kTokens, int kSplits = 1>
__device__ __forceinline__ void finish(const Params& p, const Work& work, int expert,
                                       const float (&acc)[kTokens / 2], uint8_t* inbox,
                                       Barrier& received) {
  if constexpr (kSplits < kMostBlocks) {
    if (p.shape.splits > kSplits)
      return finish<kTokens, 2 * kSplits>(p, work, expert, acc, inbox, received);
  }
  const SplitK<kTokens, kSplits> totals(acc, work.split, work.peer * kSplits,
                                        reinterpret_cast<float4*>(inbox), received);
  __syncwarp();
  cute::cluster_arrive_relaxed();
  totals.write(p.score, work.token, expert);
}

template <class T, class W, int kTokens>
__global__ __launch_bounds__(kGroupThreads* most_consumers(kTokens, std::is_same_v<W, float>) +
                             32) void many_tokens_kernel(const __grid_constant__ Params p) {
  constexpr bool kFloats = std::is_same_v<W, float>;
  extern __shared__ __align__(1024) uint8_t memory[];
  Barriers& barriers = *reinterpret_cast<Barriers*>(memory);
  uint8_t* stages = memory + kBarrierBytes;
  const int consumer = uniform(threadIdx.x / kGroupThreads);
  const bool is_consumer = consumer < p.shape.consumers,
             is_producer = !is_consumer && cute::elect_one_sync();
  const Work work(p);

  if (is_producer) {
    const int readers =
        kFloats ? p.shape.consumer_threads() : p.shape.consumers * p.shape.multicast;
    for (int i = 0; i < p.stages; ++i) barriers.full[i].init(1), barriers.empty[i].init(readers);
    expect_fragments(barriers.received, p.shape, work.split);
    cutlass::arch::fence_barrier_init();
    prefetch_operands<W>(p, work);
  }
  __syncthreads();
  if (p.shape.cluster() > 1) cute::cluster_arrive_relaxed(), cute::cluster_wait();
  await_earlier_kernels();

  if (is_consumer) {
    float acc[kTokens / 2];
    if constexpr (kFloats) {
      consume_floats<T, kTokens>(p, barriers, stages, consumer, acc);
    } else {
      consume<T, kTokens>(p, work, barriers, stages, consumer, acc);
    }
    const int expert =
        work.expert + consumer * kLine + (kFloats ? float_weights_row() : accumulator_row());
    finish<kTokens>(p, work, expert, acc, stages + p.stages * p.shape.stage_bytes(),
                    barriers.received);
  } else {
    if (is_producer) produce<W>(p, work, barriers, stages);
    __syncwarp();
    cute::cluster_arrive_relaxed();
  }
  __syncwarp();
  cute::cluster_wait();  // no block may leave while another can write to its memory
}

// A cluster must fit in one GPC, and the GPCs' sizes differ from card to card.
ResidentBlocks resident_blocks() {
  ResidentBlocks blocks{};
  const auto kernel = many_tokens_kernel<half, half, kMostMmaN>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kHopperSharedBytes);
  for (unsigned splits = 1; splits <= kMostBlocks; ++splits) {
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
ScoreShape shape_for(const ScoreParams& p, int splits) {
  struct Cached {
    ResidentBlocks resident = resident_blocks();
    std::array<int, 5> sizes{};
    ScoreShape shape;
  };
  static thread_local std::map<int, Cached> of_devices;
  int device = 0;
  cudaGetDevice(&device);
  Cached& cached = of_devices[device];
  if (const std::array sizes{p.tokens, p.hidden, p.experts, size_of(p.w.dtype), splits};
      sizes != cached.sizes) {
    cached.sizes = sizes;
    cached.shape = choose_shape(p, cached.resident, splits);
  }
  return cached.shape;
}

template <class T, class W, int kTokens = kMmaNStep>
auto kernel_of(int tokens) {
  constexpr bool kFloats = std::is_same_v<W, float>;
  if constexpr (kTokens < most_tokens(kFloats)) {
    if (tokens > kTokens) return kernel_of<T, W, next_width(kTokens, kFloats)>(tokens);
  }
  return many_tokens_kernel<T, W, kTokens>;
}

template <class T>
auto kernel_of(const ScoreShape& shape) {
  return shape.float_weights ? kernel_of<T, float>(shape.tokens) : kernel_of<T, T>(shape.tokens);
}

Status launch_tiles(const ScoreParams& score, const ScoreShape& shape, const Gpu& gpu) {
  Params p{};
  p.score = score;
  p.shape = shape;
  p.steps = shape.steps(score);
  p.stages = shape.stages(score);
  // An x that L2 could not keep anyway should not evict the weights.
  const bool streams =
      2ll * score.tokens * score.hidden > 40 << 20 && shape.expert_tiles(score) == shape.multicast;
  p.x_hint = streams ? kEvictFirst : kEvictNormal;
  const Status status =
      first_failure({matrix_map(&p.x, score.x.data, score.tokens, score.hidden, shape.tokens),
                     matrix_map(&p.w, score.w.data, score.experts,
                                score.hidden << shape.float_weights, shape.experts())});
  if (!status.ok()) return status;
  const size_t bytes = kBarrierBytes + p.stages * shape.stage_bytes() + shape.inbox_bytes();
  const Grid grid{dim3(shape.blocks(score)), shape.consumer_threads() + 32, bytes, shape.cluster()};
  const auto kernel =
      score.x.dtype == DType::kFloat16 ? kernel_of<half>(shape) : kernel_of<bfloat16>(shape);
  return launch("Hopper router GEMM for many tokens", kernel, grid, gpu, p);
}

}  // namespace

Status score_many_tokens(const ScoreParams& p, const Gpu& gpu) {
  return launch_tiles(p, shape_for(p, gpu.is_batch_invariant ? invariant_splits(p) : 0), gpu);
}

}  // namespace paddle_moe::sm90
