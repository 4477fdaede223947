// A cluster owns a tile of the logits, and each of its blocks a slice of the depth. One warp loads
// by TMA; each of up to four warpgroups multiplies 64 experts by the tile's tokens. The blocks then
// add up their sums (split_sums.cuh).
//
// A cluster may own several tiles of the same tokens. Twin blocks then take turns to load those,
// for all.
#include <algorithm>
#include <array>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <map>

#include "kernels/arch/sm90/barrier.cuh"
#include "kernels/arch/sm90/tma.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/routing/sm90/float_weights.cuh"
#include "kernels/routing/sm90/score.h"
#include "kernels/routing/sm90/split_sums.cuh"

namespace paddle_moe::sm90 {
namespace {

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
  Barrier loaded[kMostSlots], freed[kMostSlots], received;
};
constexpr int kBarrierBytes = 1024;  // keeps the slots aligned
static_assert(sizeof(Barriers) <= kBarrierBytes);

// What a block works on. A cluster holds one tile's blocks, and then its twins'.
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
  __device__ int rank_of_twin(const Params& p, int which) const {
    return which * p.shape.splits + split;
  }
};

// The maps count elements of two bytes, so a step has as many lines of weights as this.
template <class W>
constexpr int kWeightLines = sizeof(W) / kElementBytes;

// Unlike a load, a prefetch into L2 is safe while the kernel before may still write.
template <class W>
__device__ void prefetch_operands(const Params& p, const Work& work) {
  constexpr int kTokenSteps = 3;
  for (int step = 0; step < p.slots; ++step) {
    const int k = work.k(p, step);
    if (work.expert == 0 && step < kTokenSteps)
      cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&p.x, k, work.token);
    for (int line = 0; work.token == 0 && line < kWeightLines<W>; ++line)
      cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&p.w, k * kWeightLines<W> + line * kLine, work.expert);
  }
}

template <class W>
__device__ void load_operands(const Params& p, const Work& work, Barriers& barriers,
                              uint8_t* slots) {
  const auto x_hint = static_cast<uint64_t>(p.x_hint);
  uint16_t twins = 0;
  for (int twin = 0; twin < p.shape.twins; ++twin) twins |= 1 << work.rank_of_twin(p, twin);
  PipelineState ring{p.slots}, turn{p.shape.twins};
  for (int step = 0; step < p.steps; ++step, ring.advance(), turn.advance()) {
    uint8_t* w = slots + ring.index * p.shape.slot_bytes();
    uint8_t* x = w + kWeightLines<W> * p.shape.experts() * kLineBytes;
    auto* loaded = reinterpret_cast<uint64_t*>(&barriers.loaded[ring.index]);
    const int k = work.k(p, step);
    wait(barriers.freed[ring.index], ring.parity ^ 1);
    barriers.loaded[ring.index].arrive_and_expect_tx(p.shape.slot_bytes());
    if (p.shape.twins == 1) {
      cute::SM90_TMA_LOAD_2D::copy(&p.x, loaded, x_hint, x, k, work.token);
    } else if (turn.index == work.twin) {
      cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&p.x, loaded, twins, x_hint, x, k, work.token);
    }
    for (int line = 0; line < kWeightLines<W>; ++line) {
      cute::SM90_TMA_LOAD_2D::copy(&p.w, loaded, static_cast<uint64_t>(Hint::EVICT_NORMAL),
                                   w + line * p.shape.experts() * kLineBytes,
                                   k * kWeightLines<W> + line * kLine, work.expert);
    }
  }
}

__device__ uint32_t slot_address(const Params& p, const uint8_t* slots, const PipelineState& ring) {
  return cute::cast_smem_ptr_to_uint(slots) % (1 << 18) + ring.index * p.shape.slot_bytes();
}

template <class T, int kTokens>
__device__ void multiply(const Params& p, const Work& work, Barriers& barriers, uint8_t* slots,
                         int group, float (&sums)[kTokens / 2]) {
  PipelineState ring{p.slots};
  const int twin = threadIdx.x / 32 % kMostTwins, twin_block = work.rank_of_twin(p, twin);
  const bool tells_twin = twin < p.shape.twins && threadIdx.x % 32 == 0;
  for (float& sum : sums) sum = 0.f, cute::warpgroup_fence_operand(sum);
  __builtin_assume(p.steps > 0);
#pragma unroll 1
  for (int step = 0; step < p.steps; ++step, ring.advance()) {
    const uint32_t slot = slot_address(p, slots, ring);
    const uint32_t w = (slot + group * kBoxBytes) / 16,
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
    if (step > 0) barriers.freed[ring.previous()].arrive(twin_block, tells_twin);
  }
  cute::warpgroup_wait<0>();
  for (float& sum : sums) cute::warpgroup_fence_operand(sum);
}

// Each thread reads weights itself, so each frees the slot.
template <class T, int kTokens>
__device__ void multiply_floats(const Params& p, Barriers& barriers, uint8_t* slots, int group,
                                float (&sums)[kTokens / 2]) {
  PipelineState ring{p.slots};
  const int line_bytes = p.shape.experts() * kLineBytes;
  for (float& sum : sums) sum = 0.f;
#pragma unroll 1
  for (int step = 0; step < p.steps; ++step, ring.advance()) {
    const uint8_t* w = slots + ring.index * p.shape.slot_bytes() + group * kBoxBytes;
    const uint32_t x = slot_address(p, slots, ring) + 2 * line_bytes;
    wait(barriers.loaded[ring.index], ring.parity);
#pragma unroll
    for (int line = 0; line < 2; ++line)
      multiply_float_line<T, kTokens>(w + line * line_bytes, x + line * kLineFloats * sizeof(T),
                                      sums);
    barriers.freed[ring.index].arrive();
  }
}

// `expert` is the first of the thread's two.
template <int kTokens, int kSplits = 1>
__device__ __forceinline__ void finish(const Params& p, const Work& work, int expert,
                                       const float (&sums)[kTokens / 2], uint8_t* inbox,
                                       Barrier& received) {
  if constexpr (kSplits < kMostBlocks) {
    if (p.shape.splits > kSplits)
      return finish<kTokens, 2 * kSplits>(p, work, expert, sums, inbox, received);
  }
  const SplitSums<kTokens, kSplits> totals(sums, work.split, work.twin * kSplits,
                                           reinterpret_cast<float4*>(inbox), received);
  __syncwarp();
  cute::cluster_arrive_relaxed();
  totals.write(p.score, work.token, expert);
}

template <class T, class W, int kTokens>
__global__ __launch_bounds__(128 * most_groups(kTokens, std::is_same_v<W, float>) +
                             32) void many_tokens_kernel(const __grid_constant__ Params p) {
  constexpr bool kFloats = std::is_same_v<W, float>;
  extern __shared__ __align__(1024) uint8_t memory[];
  Barriers& barriers = *reinterpret_cast<Barriers*>(memory);
  uint8_t* slots = memory + kBarrierBytes;
  const int group = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0);
  const bool multiplies = group < p.shape.groups, loads = !multiplies && cute::elect_one_sync();
  const Work work(p);

  if (loads) {
    const int readers = kFloats ? p.shape.math_threads() : p.shape.groups * p.shape.twins;
    for (int i = 0; i < p.slots; ++i) barriers.loaded[i].init(1), barriers.freed[i].init(readers);
    expect_pieces(barriers.received, p.shape, work.split);
    cutlass::arch::fence_barrier_init();
    prefetch_operands<W>(p, work);
  }
  __syncthreads();
  if (p.shape.cluster() > 1) cute::cluster_arrive_relaxed(), cute::cluster_wait();
  await_earlier_kernels();

  if (multiplies) {
    float sums[kTokens / 2];
    if constexpr (kFloats) {
      multiply_floats<T, kTokens>(p, barriers, slots, group, sums);
    } else {
      multiply<T, kTokens>(p, work, barriers, slots, group, sums);
    }
    const int expert =
        work.expert + group * kLine + (kFloats ? float_weights_row() : accumulator_row());
    finish<kTokens>(p, work, expert, sums, slots + p.slots * p.shape.slot_bytes(),
                    barriers.received);
  } else {
    if (loads) load_operands<W>(p, work, barriers, slots);
    __syncwarp();
    cute::cluster_arrive_relaxed();
  }
  __syncwarp();
  cute::cluster_wait();  // no block may leave while another can write to its memory
}

// A cluster must fit one of the chip's groups of SMs, whose sizes differ from card to card.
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
ScoreShape shape_for(const ScoreParams& p) {
  struct Known {
    ResidentBlocks resident = resident_blocks();
    std::array<int, 4> sizes{};
    ScoreShape shape;
  };
  static thread_local std::map<int, Known> of_devices;
  int device = 0;
  cudaGetDevice(&device);
  Known& known = of_devices[device];
  if (const std::array sizes{p.tokens, p.hidden, p.experts, size_of(p.w.dtype)};
      sizes != known.sizes) {
    known.sizes = sizes;
    known.shape = choose_shape(p, known.resident);
  }
  return known.shape;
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
  p.slots = shape.slots(score);
  // An x that L2 could not keep anyway should not evict the weights.
  const bool streams =
      2ll * score.tokens * score.hidden > 40 << 20 && shape.expert_tiles(score) == shape.twins;
  p.x_hint = streams ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;
  const Status status =
      first_failure({matrix_map(&p.x, score.x.data, score.tokens, score.hidden, shape.tokens),
                     matrix_map(&p.w, score.w.data, score.experts,
                                score.hidden << shape.float_weights, shape.experts())});
  if (!status.ok()) return status;
  const size_t bytes = kBarrierBytes + p.slots * shape.slot_bytes() + shape.inbox_bytes();
  const Grid grid{dim3(shape.blocks(score)), shape.math_threads() + 32, bytes, shape.cluster()};
  const auto kernel =
      score.x.dtype == DType::kFloat16 ? kernel_of<half>(shape) : kernel_of<bfloat16>(shape);
  return launch("Hopper router GEMM for many tokens", kernel, grid, gpu, p);
}

}  // namespace

Status score_many_tokens(const ScoreParams& p, const Gpu& gpu) {
  return launch_tiles(p, shape_for(p), gpu);
}

}  // namespace paddle_moe::sm90
