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

__device__ __forceinline__ int steps_of(const Segment& shape_k) {
  return max(ceil_div(shape_k.count, kLine), kConsumers);
}

// The rows that a step multiplies, padding included. An empty expert multiplies one slice of zeros.
__device__ __forceinline__ int rows_of(const Segment& shape_k, int step) {
  return min(max(shape_k.count, 1) - step * kLine, kLine);
}

// One thread. It claims the next tile early, because a small expert's tiles are short.
__device__ __forceinline__ void run_producer(const Params& p, Shared& shared) {
  StageCursor cursor;
  int number = blockIdx.x;
  for (FixedPipelineState<kQueuedTiles> queue;; ++queue.count) {
    const int index = number / p.expert_tiles;
    const bool exists = index < p.grad.segments.experts;
    const Segment shape_k = exists ? p.grad.segment(index) : Segment{-1};
    const Tile tile =
        p.tiling.tile(shape_k.expert, 0, p.grad.gathered_width, number % p.expert_tiles);
    shared.tiles[queue.index()] = tile;
    shared.k_ranges[queue.index()] = shape_k;
    shared.announced[queue.index()].arrive();
    if (!exists) return;
    if (p.grad.tile_counter) number = atomicAdd(p.grad.tile_counter, 1);
    const int row_boxes = p.grad.row_tokens ? 0 : ceil_div(tile.rows, kLine);
#pragma unroll 1
    for (int step = 0; step < steps_of(shape_k); ++step, ++cursor.count) {
      Barrier& full = shared.full[cursor.index()];
      Stage& stage = shared.stages[cursor.index()];
      const int size = min(shape_k.count - step * kLine, kLine);
      wait(shared.empty[cursor.index()], cursor.parity() ^ 1);
      if (rows_of(shape_k, step) <= 0) {
        full.arrive();
        continue;
      }
      const auto load = [&](const CUtensorMap& map, void* box, int column) {
        cute::SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<uint64_t*>(&full), kKeepInL2, box,
                                     column, kEdge - size, shape_k.start + step * kLine + size,
                                     +kEdge);
      };
      full.arrive_and_expect_tx((kWeightBoxes + row_boxes) * kBoxBytes);
#pragma unroll
      for (int box = 0; box < kWeightBoxes; ++box)
        load(p.sorted, stage.weights[box], weight_box(false, tile.n_tile, box).first_n);
#pragma unroll
      for (int box = 0; box < kGatheredBoxes; ++box) {
        if (box < row_boxes)
          load(p.gathered, stage.rows[box * kLine], tile.first_row + box * kLine);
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
      cute::cast_smem_ptr_to_uint(&shared.stages[0].rows[first_row][16 * (chunk ^ first_row % 8)]);
  StageCursor cursor;
  for_each_tile(shared, [&](Tile tile, Segment shape_k) {
    const char* x =
        static_cast<const char*>(p.grad.gathered.data) + 2 * tile.first_row + 16 * chunk;
    const int columns = tile.rows - 8 * chunk;  // from this thread's first to the tile's last
    // The eight threads of a line share its tokens for two steps, and read them two steps ahead:
    // a load returns only after the copies before it.
    const auto token_for = [&](int step) {
      const int row = step * kLine + chunk * kSlice + first_row;
      return row < shape_k.count ? p.grad.row_tokens[shape_k.start + row] : -1;
    };
    int tokens, next_tokens = token_for(0);
#pragma unroll 1
    for (int step = 0; step < steps_of(shape_k); ++step, ++cursor.count) {
      const uint32_t target = first_target + cursor.index() * sizeof(Stage);
      if (step % 2 == 0) tokens = next_tokens, next_tokens = token_for(step + 2);
      wait(shared.empty[cursor.index()], cursor.parity() ^ 1);
#pragma unroll
      for (int i = 0; i < kSlices; ++i) {
        const int token = __shfl_sync(kWholeWarp, tokens, step % 2 * kSlices + i, 8);
#pragma unroll
        for (int box = 0; box < kGatheredBoxes; ++box) {
          // Columns past the tile's last keep stale values, whose sums are never stored.
          if (box * kLine >= columns || i * kSlice >= rows_of(shape_k, step)) continue;
          copy_chunk(target + box * kBoxBytes + i * kSlice * kLineBytes, x + box * kLineBytes,
                     max(token, 0), row_bytes, token < 0 ? 0 : 16);
        }
      }
      cutlass::arch::cpasync_barrier_arrive_noinc(
          reinterpret_cast<uint64_t*>(&shared.full[cursor.index()]));
    }
  });
}

template <class T, int kWidth>
__device__ __forceinline__ void multiply_step(uint32_t stage, int group, int rows, bool first,
                                              Accumulators& acc) {
  using Mma = Instruction<T, kWidth, gmma::Major::MN, gmma::Major::MN>;
  const uint32_t sorted = (stage + group * kConsumerBoxes * kBoxBytes) / 16;
  const uint32_t gathered = (stage + kWeightBoxes * kBoxBytes) / 16;
  const auto multiply_slice = [&](int row) {
#pragma unroll
    for (int product = 0; product < kConsumerBoxes; ++product) {
      issue<Mma>(describe(sorted + (product * kBoxBytes + row * kLineBytes) / 16),
                 describe(gathered + row * kLineBytes / 16, kBoxBytes), acc[product],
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
__device__ __forceinline__ void store_sorted_first(const Accumulators& acc, int columns,
                                                   Stage& stage) {
  const int lane = threadIdx.x % 32, line = threadIdx.x / 32 % 4 * 16 + lane % 16;
#pragma unroll
  for (int column = 0; column < kMaxRows; column += 16) {
    if (column % kLine == 0 && column >= columns) break;
    const int byte = 16 * ((column % kLine / 8 + lane / 16) ^ (lane % 8));
#pragma unroll
    for (int product = 0; product < kConsumerBoxes; ++product) {
      const float* v = acc[product] + column / 2;
      cute::SM90_U32x4_STSM_N::copy(pack<T>(v[0], v[1]), pack<T>(v[2], v[3]), pack<T>(v[4], v[5]),
                                    pack<T>(v[6], v[7]),
                                    reinterpret_cast<cute::uint128_t&>(
                                        stage.out[product][column / kLine * kLine + line][byte]));
    }
  }
}

template <class T>
__device__ __forceinline__ void run_consumer(const Params& p, Shared& shared, int group) {
  StageCursor cursor;
  Accumulators acc = {};
  for_each_tile(shared, [&](Tile tile, Segment shape_k) {
    with_mma_n<kLine>(tile.rows, [&](auto width) {
      mainloop<true>(shared, group, cursor, steps_of(shape_k), [&](uint32_t stage, int step) {
        multiply_step<T, decltype(width)::value>(stage, group, rows_of(shape_k, step), step == 0,
                                                 acc);
      });
    });
    end_tile<true>(shared, group, cursor, steps_of(shape_k), acc);
    const int stage = output_stage(cursor, group);
    if (p.grad.sorted_first) {
      store_sorted_first<T>(acc, tile.rows, shared.stages[stage]);
    } else {
      store_to_shared<T>(Activation::kNone, acc, tile.rows, shared.stages[stage].out[0], kMaxRows);
    }
    hand_to_storer(shared, stage);
  });
}

__device__ __forceinline__ void run_storer(const Params& p, Shared& shared) {
  StageCursor cursor;
  OutputStages output_ready;
  for_each_tile(shared, [&](Tile tile, Segment shape_k) {
    cursor.count += steps_of(shape_k);
    output_ready.store_tile(shared, cursor, [&](int group, Stage& stage) {
      for (int product = 0; product < kConsumerBoxes; ++product) {
        const int s = weight_box(false, tile.n_tile, group * kConsumerBoxes + product).first_n;
        for (int line = 0; line < tile.rows && s < p.grad.sorted_width; line += kLine) {
          const int g = tile.first_row + line;
          cute::SM90_TMA_STORE_3D::copy(&p.out, stage.out[product][line],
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
      shared, p.grad.starts_early, [&](int group) { run_consumer<T>(p, shared, group); },
      [&] {
        if (cute::elect_one_sync()) run_producer(p, shared);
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
