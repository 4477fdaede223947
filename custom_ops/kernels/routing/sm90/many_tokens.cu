// A cluster owns a tile of the logits, and each of its blocks a slice of the depth. One warp loads
// by TMA; one or two warpgroups multiply 64 tokens each by the tile's experts. The blocks then
// share out the tile, and sum each other's parts in the memory that held the operands.
#include <algorithm>
#include <cute/arch/copy_sm90_tma.hpp>
#include <map>

#include "kernels/common/launch.cuh"
#include "kernels/gemm/sm90/tensor_maps.cuh"
#include "kernels/gemm/sm90/wgmma.cuh"
#include "kernels/routing/sm90/cluster_sum.cuh"
#include "kernels/routing/sm90/score.h"

namespace paddle_moe::sm90 {
namespace {

constexpr int kGroupTokens = 64;
constexpr int kPieceBytes = 16 * 8 * sizeof(float);
constexpr int kMostSplits = 8;  // the largest portable cluster
constexpr int kMostSlots = 14;
constexpr int kMostSharedBytes = 226 * 1024;

using Hint = cute::TMA::CacheHintSm90;

struct Shape {
  int groups, width, splits;

  MOE_HOST_DEVICE int tokens() const { return groups * kGroupTokens; }
  MOE_HOST_DEVICE int slot_bytes() const { return (tokens() + width) * kLineBytes; }
  MOE_HOST_DEVICE int sum_bytes() const { return tokens() * width * sizeof(float); }
};

struct Params {
  CUtensorMap x, w;
  ScoreParams score;
  Shape shape;
  int steps;  // of each block
  int slots;
  Hint x_hint;
};

struct Barriers {
  Inbox loaded[kMostSlots], freed[kMostSlots], inbox;
};
constexpr int kBarrierBytes = 1024;  // keeps the slots aligned
static_assert(sizeof(Barriers) <= kBarrierBytes);

struct Ring {
  int slots, index = 0;
  uint32_t parity = 0;

  __device__ void advance() {
    if (++index == slots) index = 0, parity ^= 1;
  }
};

__device__ void load_operands(const Params& p, Barriers& barriers, uint8_t* slots, int token,
                              int expert, int first_k) {
  Ring ring{p.slots};
  for (int step = 0; step < p.steps; ++step, ring.advance()) {
    uint8_t* slot = slots + ring.index * p.shape.slot_bytes();
    auto* loaded = reinterpret_cast<uint64_t*>(&barriers.loaded[ring.index]);
    const int k = first_k + step * kLine;
    barriers.freed[ring.index].wait(ring.parity ^ 1);
    barriers.loaded[ring.index].arrive_and_expect_tx(p.shape.slot_bytes());
    cute::SM90_TMA_LOAD_2D::copy(&p.x, loaded, static_cast<uint64_t>(p.x_hint), slot, k, token);
    cute::SM90_TMA_LOAD_2D::copy(&p.w, loaded, static_cast<uint64_t>(Hint::EVICT_NORMAL),
                                 slot + p.shape.tokens() * kLineBytes, k, expert);
  }
}

template <class T, int kWidth>
__device__ void multiply(const Params& p, Barriers& barriers, uint8_t* slots, int group,
                         float (&sums)[kWidth / 2]) {
  Ring ring{p.slots};
  __builtin_assume(p.steps > 0);
#pragma unroll 1
  for (int step = 0; step < p.steps; ++step, ring.advance()) {
    const uint32_t slot =
        cute::cast_smem_ptr_to_uint(slots) % (1 << 18) + ring.index * p.shape.slot_bytes();
    const uint32_t x = (slot + group * kGroupTokens * kLineBytes) / 16,
                   w = (slot + p.shape.tokens() * kLineBytes) / 16;
    barriers.loaded[ring.index].wait(ring.parity);
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kLine / 16; ++k) {
      issue<Instruction<T, kWidth, gmma::Major::K>>(describe(x + 2 * k), describe(w + 2 * k), sums,
                                                    step > 0 || k > 0,
                                                    std::make_index_sequence<kWidth / 2>{});
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    if (threadIdx.x % 128 == 0) barriers.freed[ring.index].arrive();
  }
  for (float& sum : sums) cute::warpgroup_fence_operand(sum);
}

// A piece is one warp's 16 tokens by 8 experts; piece n is summed by block n % splits.
template <class T, int kWidth>
__global__ __launch_bounds__(2 * 128 +
                             32) void many_tokens_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Barriers& barriers = *reinterpret_cast<Barriers*>(memory);
  uint8_t* slots = memory + kBarrierBytes;
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int splits = p.shape.splits, rank = blockIdx.x % splits;
  const int tile = blockIdx.x / splits, expert_tiles = ceil_div(p.score.experts, kWidth);
  const int token = tile / expert_tiles * p.shape.tokens(), expert = tile % expert_tiles * kWidth;
  const int math_warps = 4 * p.shape.groups, first_k = rank * p.steps * kLine;
  const int pieces = math_warps * (kWidth / 8), share = ceil_div(pieces, splits);
  const int my_pieces = ceil_div(pieces - rank, splits);
  const bool loads = warp == math_warps && cute::elect_one_sync();

  if (loads) {
    for (int i = 0; i < p.slots; ++i)
      barriers.loaded[i].init(1), barriers.freed[i].init(p.shape.groups);
    open_inbox(barriers.inbox, my_pieces * kPieceBytes * (splits - 1));
    cute::prefetch_tma_descriptor(&p.x);
    // Unlike a load, a prefetch into L2 is safe while the kernel before may still write.
    for (int step = 0; token == 0 && step < min(p.steps, kMostSlots); ++step) {
      cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&p.w, first_k + step * kLine, expert);
    }
  }
  __syncthreads();
  await_earlier_kernels();

  auto* received = reinterpret_cast<float4*>(slots) + lane;  // [splits,share,32]
  if (warp == math_warps) {
    if (loads) load_operands(p, barriers, slots, token, expert, first_k);
    __syncwarp();
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  } else {
    float sums[kWidth / 2];
    multiply<T, kWidth>(p, barriers, slots, warp / 4, sums);
    cute::cluster_arrive_relaxed();  // every block has finished with its operands
    cute::cluster_wait();
    int owner = warp * (kWidth / 8) % splits;
    float4* target = received + 32 * (rank * share + warp * (kWidth / 8) / splits);
#pragma unroll
    for (int j = 0; j < kWidth / 8; ++j) {
      const float4 sum{sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]};
      if (owner == rank) {
        *target = sum;
      } else {
        send(sum, target, barriers.inbox, owner);
      }
      if (++owner == splits) owner = 0, target += 32;
    }
  }
  __syncthreads();
  barriers.inbox.wait(0);

#pragma unroll 2
  for (int mine = warp; mine < my_pieces; mine += math_warps + 1) {
    float4 sum = {};
#pragma unroll
    for (int source = 0; source < kMostSplits && source < splits; ++source)
      add(sum, received[32 * (source * share + mine)]);
    const int piece = mine * splits + rank;
    const int64_t row = int64_t{token} + piece / (kWidth / 8) * 16 + lane / 4;
    const int column = expert + piece % (kWidth / 8) * 8 + lane % 4 * 2;
    store_pair(p.score, row, column, sum.x, sum.y);
    store_pair(p.score, row + 8, column, sum.z, sum.w);
  }
}

int64_t blocks_of(const Shape& shape, const ScoreParams& p) {
  return int64_t{ceil_div(p.tokens, shape.tokens())} * ceil_div(p.experts, shape.width) *
         shape.splits;
}

// How many blocks run at once with an SM each. A cluster must fit one of the chip's groups of SMs,
// whose sizes differ from card to card.
int resident_blocks(int splits) {
  static thread_local std::map<std::pair<int, int>, int> known;
  int device = 0;
  cudaGetDevice(&device);
  int& blocks = known[{device, splits}];
  if (blocks > 0) return blocks;
  const auto kernel = many_tokens_kernel<half, 256>;
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(splits), 1, 1};
  const cudaLaunchConfig_t config{dim3(splits), dim3(32), kMostSharedBytes, nullptr, &cluster, 1};
  int clusters = 0;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kHopperSharedBytes);
  cudaOccupancyMaxActiveClusters(&clusters, kernel, &config);
  return blocks = std::max(1, clusters * splits);
}

// The shape of least estimated time, in nanoseconds from rates measured on an H100.
Shape choose_shape(const ScoreParams& p) {
  constexpr double kLoadedBytesPerNs = 100, kSentBytesPerNs = 25, kFixedNs = 1000;
  Shape best{};
  double least = INFINITY;
  for (int groups : {1, 2}) {
    for (int width : {32, 64, 96, 128, 192, 256}) {
      for (int splits = 1; splits <= kMostSplits; ++splits) {
        const Shape shape{groups, width, splits};
        const double time =
            ceil_div(blocks_of(shape, p), resident_blocks(splits)) *
            (kFixedNs +
             ceil_div(p.hidden, kLine * splits) * (shape.slot_bytes() / kLoadedBytesPerNs) +
             shape.sum_bytes() / kSentBytesPerNs * (splits - 1) / splits);
        if (time < least) least = time, best = shape;
      }
    }
  }
  return best;
}

template <class T>
auto kernel_of(int width) {
  switch (width) {
    case 32:
      return many_tokens_kernel<T, 32>;
    case 64:
      return many_tokens_kernel<T, 64>;
    case 96:
      return many_tokens_kernel<T, 96>;
    case 128:
      return many_tokens_kernel<T, 128>;
    case 192:
      return many_tokens_kernel<T, 192>;
    default:
      return many_tokens_kernel<T, 256>;
  }
}

}  // namespace

Status score_many_tokens(const ScoreParams& score, const Gpu& gpu) {
  Params p{};
  p.score = score;
  p.shape = choose_shape(score);
  const Shape& shape = p.shape;
  p.steps = ceil_div(score.hidden, kLine * shape.splits);
  // Small tiles leave room for a second block, so that launches overlap and clusters always fit.
  const int ring_bytes = shape.slot_bytes() <= 24 * 1024 ? 110 * 1024 : kMostSharedBytes;
  p.slots = std::min({p.steps, kMostSlots, ring_bytes / shape.slot_bytes()});
  // An x that L2 could not keep anyway should not evict the weights.
  const bool streams = 2ll * score.tokens * score.hidden > 40 << 20 && score.experts <= shape.width;
  p.x_hint = streams ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;
  if (!matrix_map(&p.x, score.x.data, score.tokens, score.hidden, shape.tokens()) ||
      !matrix_map(&p.w, score.w.data, score.experts, score.hidden, shape.width)) {
    return {"router GEMM: the driver refused a TMA descriptor"};
  }
  const size_t bytes = kBarrierBytes + std::max(p.slots * shape.slot_bytes(),
                                                shape.sum_bytes() + kMostSplits * kPieceBytes);
  const Grid grid{dim3(blocks_of(shape, score)), 128 * shape.groups + 32, bytes, shape.splits};
  const auto kernel = score.x.dtype == DType::kFloat16 ? kernel_of<half>(shape.width)
                                                       : kernel_of<bfloat16>(shape.width);
  return launch("router GEMM", kernel, grid, gpu, p);
}

}  // namespace paddle_moe::sm90
