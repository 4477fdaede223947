// A weight's gradient, with kernel.cuh's roles and ring. The depth is now an expert's rows, 64 a
// step.
//
// A tile is 256 columns of the sorted operand, on wgmma's M side, by up to kMaxRows columns of the
// gathered one. Both are read as they lie in memory, a line to a row. Both are zero past the
// expert's last row, since 0 times a neighbour's NaN is NaN.
#include "kernels/gemm/sm90/epilogue.cuh"
#include "kernels/gemm/sm90/mainloop.cuh"
#include "kernels/gemm/sm90/transfers.cuh"

namespace paddle_moe::sm90 {
namespace {

using Params = WeightGradKernelParams;

constexpr int kSlice = 16;  // the depth of one wgmma
constexpr int kGatheredBoxes = kMaxRows / kLine;

__device__ __forceinline__ int steps_of(const Segment& depth) {
  return max(ceil_div(depth.count, kLine), kMathGroups);
}

// The rows that a step multiplies, padding included. An empty expert multiplies one slice of zeros.
__device__ __forceinline__ int rows_of(const Segment& depth, int step) {
  return min(max(depth.count, 1) - step * kLine, kLine);
}

// One thread. It claims the next tile early, because a small expert's tiles are short.
__device__ __forceinline__ void run_loader(const Params& p, Shared& shared) {
  SlotCursor cursor;
  int number = blockIdx.x;
  for (Cursor<kQueuedTiles> queue;; ++queue.count) {
    const int index = number / p.expert_tiles;
    const bool exists = index < p.grad.segments.experts;
    const Segment depth = exists ? p.grad.segment(index) : Segment{-1};
    const Tile tile =
        p.tiling.tile(depth.expert, 0, p.grad.gathered_width, number % p.expert_tiles);
    shared.tiles[queue.index()] = tile;
    shared.depths[queue.index()] = depth;
    shared.announced[queue.index()].arrive();
    if (!exists) return;
    if (p.grad.tile_counter) number = atomicAdd(p.grad.tile_counter, 1);
    const int row_boxes = p.grad.row_tokens ? 0 : ceil_div(tile.rows, kLine);
#pragma unroll 1
    for (int step = 0; step < steps_of(depth); ++step, ++cursor.count) {
      Barrier& loaded = shared.loaded[cursor.index()];
      Slot& slot = shared.slots[cursor.index()];
      const int size = min(depth.count - step * kLine, kLine);
      wait(shared.freed[cursor.index()], cursor.parity() ^ 1);
      if (rows_of(depth, step) <= 0) {
        loaded.arrive();
        continue;
      }
      const auto load = [&](const CUtensorMap& map, void* box, int column) {
        cute::SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<uint64_t*>(&loaded), kKeepInL2, box,
                                     column, kEdge - size, depth.start + step * kLine + size,
                                     +kEdge);
      };
      loaded.arrive_and_expect_tx((kWeightBoxes + row_boxes) * kWeightBoxBytes);
#pragma unroll
      for (int box = 0; box < kWeightBoxes; ++box)
        load(p.sorted, slot.weights[box], weight_box(false, tile.feature_tile, box).first_feature);
#pragma unroll
      for (int box = 0; box < kGatheredBoxes; ++box) {
        if (box < row_boxes) load(p.gathered, slot.rows[box * kLine], tile.first_row + box * kLine);
      }
    }
    number += gridDim.x;
  }
}

// A thread copies one chunk of each box, in one row of each slice.
__device__ __forceinline__ void run_gatherer(const Params& p, Shared& shared, int thread) {
  static_assert(kGatherThreads / 8 == kSlice);
  constexpr int kSlices = kLine / kSlice;
  const int chunk = thread % 8, first_row = thread / 8, row_bytes = 2 * p.grad.gathered_width;
  const uint32_t first_target =
      cute::cast_smem_ptr_to_uint(&shared.slots[0].rows[first_row][16 * (chunk ^ first_row % 8)]);
  SlotCursor cursor;
  for_each_tile(shared, [&](Tile tile, Segment depth) {
    const char* x =
        static_cast<const char*>(p.grad.gathered.data) + 2 * tile.first_row + 16 * chunk;
    const int columns = tile.rows - 8 * chunk;  // from this thread's first to the tile's last
    // The eight threads of a line share its tokens for two steps, and read them two steps ahead:
    // a load returns only after the copies before it.
    const auto token_for = [&](int step) {
      const int row = step * kLine + chunk * kSlice + first_row;
      return row < depth.count ? p.grad.row_tokens[depth.start + row] : -1;
    };
    int tokens, next_tokens = token_for(0);
#pragma unroll 1
    for (int step = 0; step < steps_of(depth); ++step, ++cursor.count) {
      const uint32_t target = first_target + cursor.index() * sizeof(Slot);
      if (step % 2 == 0) tokens = next_tokens, next_tokens = token_for(step + 2);
      wait(shared.freed[cursor.index()], cursor.parity() ^ 1);
#pragma unroll
      for (int i = 0; i < kSlices; ++i) {
        const int token = __shfl_sync(kWholeWarp, tokens, step % 2 * kSlices + i, 8);
#pragma unroll
        for (int box = 0; box < kGatheredBoxes; ++box) {
          // Columns past the tile's last keep stale values, whose sums are never stored.
          if (box * kLine >= columns || i * kSlice >= rows_of(depth, step)) continue;
          copy_chunk(target + box * kWeightBoxBytes + i * kSlice * kLineBytes, x + box * kLineBytes,
                     max(token, 0), row_bytes, token < 0 ? 0 : 16);
        }
      }
      cutlass::arch::cpasync_barrier_arrive_noinc(
          reinterpret_cast<uint64_t*>(&shared.loaded[cursor.index()]));
    }
  });
}

template <class T, int kWidth>
__device__ __forceinline__ void multiply_step(uint32_t slot, int group, int rows, bool first,
                                              Sums& sums) {
  using Mma = Instruction<T, kWidth, gmma::Major::MN, gmma::Major::MN>;
  const uint32_t sorted = (slot + group * kProducts * kWeightBoxBytes) / 16;
  const uint32_t gathered = (slot + kWeightBoxes * kWeightBoxBytes) / 16;
  const auto multiply_slice = [&](int row) {
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
      issue<Mma>(describe(sorted + (product * kWeightBoxBytes + row * kLineBytes) / 16),
                 describe(gathered + row * kLineBytes / 16, kWeightBoxBytes), sums[product],
                 row > 0 || !first, std::make_index_sequence<kWidth / 2>{});
    }
  };
  if (rows > kLine - kSlice) {
    cute::warpgroup_arrive();
#pragma unroll
    for (int row = 0; row < kLine; row += kSlice) multiply_slice(row);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    return;
  }
#pragma unroll 1
  for (int row = 0; row < rows; row += kSlice) {
    cute::warpgroup_arrive();
    multiply_slice(row);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
  }
}

// Like stage(), but with a line for each column of the sorted operand, in boxes of 64 lines.
template <class T>
__device__ __forceinline__ void stage_sorted_first(const Sums& sums, int columns, Slot& slot) {
  const int lane = threadIdx.x % 32, line = threadIdx.x / 32 % 4 * 16 + lane % 16;
#pragma unroll
  for (int column = 0; column < kMaxRows; column += 16) {
    if (column % kLine == 0 && column >= columns) break;
    const int byte = 16 * ((column % kLine / 8 + lane / 16) ^ (lane % 8));
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
      const float* v = sums[product] + column / 2;
      cute::SM90_U32x4_STSM_N::copy(pack<T>(v[0], v[1]), pack<T>(v[2], v[3]), pack<T>(v[4], v[5]),
                                    pack<T>(v[6], v[7]),
                                    reinterpret_cast<cute::uint128_t&>(
                                        slot.out[product][column / kLine * kLine + line][byte]));
    }
  }
}

template <class T>
__device__ __forceinline__ void run_math(const Params& p, Shared& shared, int group) {
  SlotCursor cursor;
  Sums sums = {};
  for_each_tile(shared, [&](Tile tile, Segment depth) {
    with_width<kLine>(tile.rows, [&](auto width) {
      walk_depth<true>(shared, group, cursor, steps_of(depth), [&](uint32_t slot, int step) {
        multiply_step<T, decltype(width)::value>(slot, group, rows_of(depth, step), step == 0,
                                                 sums);
      });
    });
    end_tile<true>(shared, group, cursor, steps_of(depth), sums);
    const int slot = staging_slot(cursor, group);
    if (p.grad.sorted_first) {
      stage_sorted_first<T>(sums, tile.rows, shared.slots[slot]);
    } else {
      stage<T>(Activation::kNone, sums, tile.rows, shared.slots[slot].out[0], kMaxRows);
    }
    hand_to_storer(shared, slot);
  });
}

__device__ __forceinline__ void run_storer(const Params& p, Shared& shared) {
  SlotCursor cursor;
  StagedSlots staged;
  for_each_tile(shared, [&](Tile tile, Segment depth) {
    cursor.count += steps_of(depth);
    staged.store_tile(shared, cursor, [&](int group, Slot& slot) {
      for (int product = 0; product < kProducts; ++product) {
        const int s =
            weight_box(false, tile.feature_tile, group * kProducts + product).first_feature;
        for (int line = 0; line < tile.rows && s < p.grad.sorted_width; line += kLine) {
          const int g = tile.first_row + line;
          cute::SM90_TMA_STORE_3D::copy(&p.out, slot.out[product][line],
                                        p.grad.sorted_first ? g : s, p.grad.sorted_first ? s : g,
                                        tile.expert);
        }
      }
    });
  });
}

template <class T>
__global__ __launch_bounds__(kThreads,
                             1) void weight_grad_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&p.sorted);
    cute::prefetch_tma_descriptor(&p.out);
    shared.init(p.grad.row_tokens != nullptr, kGroupThreads);
  }
  run_roles(
      shared, p.grad.starts_early, [&](int group) { run_math<T>(p, shared, group); },
      [&] {
        if (cute::elect_one_sync()) run_loader(p, shared);
      },
      [&] { run_storer(p, shared); },
      [&](int thread) {
        if (p.grad.row_tokens) run_gatherer(p, shared, thread);
      });
}

}  // namespace

template <class T>
Status launch_weight_grad(const WeightGradKernelParams& params, int blocks, const Gpu& gpu) {
  const Grid grid{dim3(blocks), kThreads, sizeof(Shared)};
  return launch("Hopper weight gradient", weight_grad_kernel<T>, grid, gpu, params);
}

template Status launch_weight_grad<half>(const WeightGradKernelParams&, int, const Gpu&);
template Status launch_weight_grad<bfloat16>(const WeightGradKernelParams&, int, const Gpu&);

}  // namespace paddle_moe::sm90
