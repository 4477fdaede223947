// A weight's gradient, as three policies of kernel.cuh. K is an expert's rows here, 64 in a step.
//
// A tile is 256 columns of the sorted operand, on wgmma's M side, by up to 192 columns of the
// gathered one, which the kernel calls its rows. Both are read as they lie in memory, with a line
// for each k. Both are zero past the expert's last row, since 0 times a neighbour's NaN is NaN.
#include "kernels/formats/unquantized/sm90.cuh"
#include "kernels/gemm/sm90/kernel.cuh"

namespace paddle_moe::sm90 {
namespace {

struct alignas(128) WeightGradKernelParams {
  CUtensorMap sorted;
  CUtensorMap gathered;  // unused if there are row_tokens
  CUtensorMap out;
  WeightGradParams grad;
  Tiling tiling;
  int expert_tiles;
};

struct WeightGradTile : Tile {
  Segment k_range;
};

constexpr int kMmaK = 16;

template <class T>
struct OuterProduct : UnquantizedFormat<T, false> {
  template <int kN, int kBoxes, int kLines>
  struct Mma : OverwritingMma {
    template <class Accumulators>
    __device__ __forceinline__ static void issue_step(const Step& step, int consumer,
                                                      Accumulators& acc) {
      using Wgmma = Instruction<T, kN, gmma::Major::MN, gmma::Major::MN>;
      const uint32_t sorted = (step.boxes + consumer * kConsumerBoxes * kBoxBytes) / 16;
      const auto multiply = [&](int k) {
#pragma unroll
        for (int box = 0; box < kConsumerBoxes; ++box) {
          issue<Wgmma>(sm90::describe(sorted + (box * kBoxBytes + k * kLineBytes) / 16),
                       sm90::describe(step.rows / 16 + k * kLineBytes / 16, kBoxBytes), acc[box],
                       k > 0 || !step.is_first, std::make_index_sequence<kN / 2>{});
        }
      };
      if (step.k_left > kLine - kMmaK) {
        cute::warpgroup_arrive();
#pragma unroll
        for (int k = 0; k < kLine; k += kMmaK) multiply(k);
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<0>();
        return;
      }
#pragma unroll 1
      for (int k = 0; k < step.k_left; k += kMmaK) {
        cute::warpgroup_arrive();
        multiply(k);
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<0>();
      }
    }
  };
};

template <class Config>
struct WeightGradProducer {
  static constexpr bool kClaimsEarly = true;  // A small expert's tiles are short.
  static constexpr int kGatheredBoxes = Config::kRows / kLine;

  static int64_t most_tiles(const WeightGradKernelParams& p) {
    return int64_t{p.grad.segments.experts} * p.expert_tiles;
  }

  const WeightGradKernelParams& p;

  __device__ bool starts_early() const { return p.grad.starts_early; }
  __device__ Bytes prefetched() const { return {}; }
  __device__ bool gathers() const { return p.grad.row_tokens; }
  __device__ int first_scale(const Tile&) const { return 0; }
  __device__ int32_t* tile_counter() const { return p.grad.tile_counter; }
  __device__ void await_inputs(const Tile&, const Barrier&) const {}

  // An empty expert multiplies zeros once, so that its accumulators become zero.
  __device__ int shape_k(const WeightGradTile& tile) const { return max(tile.k_range.count, 1); }
  __device__ int steps(const WeightGradTile& tile) const {
    return max(ceil_div(tile.k_range.count, kLine), +Config::kConsumers);
  }
  __device__ bool skips(const WeightGradTile& tile) const {
    return p.grad.out.dtype != DType::kFloat32 &&
           tile.k_range.count > (Config::Cursor::kLeastStepsToSkip - 1) * kLine;
  }

  __device__ void prefetch_descriptors() const {
    cute::prefetch_tma_descriptor(&p.sorted);
    if (p.grad.out.dtype != DType::kFloat32) cute::prefetch_tma_descriptor(&p.out);
  }

  // Every expert has the same tiles, so this needs no scheduler.
  __device__ __forceinline__ WeightGradTile find(Scheduler&, int number) const {
    const int index = number / p.expert_tiles;
    const Segment rows = index < p.grad.segments.experts ? p.grad.segment(index) : Segment{-1};
    return {p.tiling.tile(rows.expert, 0, p.grad.gathered_width, number % p.expert_tiles), rows};
  }

  __device__ __forceinline__ void load(const WeightGradTile& tile, Pipeline<Config>& pipeline,
                                       typename Config::Cursor& cursor) const {
#pragma unroll 1
    for (int step = 0; step < steps(tile); cursor.pass_step(step++, skips(tile)))
      load_step(tile, step, pipeline.await_empty(cursor), pipeline.full[cursor.index()]);
  }

  __device__ __forceinline__ void load_step(const WeightGradTile& tile, int step,
                                            typename Config::Stage& stage, Barrier& full) const {
    if (step * kLine >= shape_k(tile)) return full.arrive();
    const int row_boxes = p.grad.row_tokens ? 0 : ceil_div(tile.rows, kLine);
    const int first = tile.k_range.start + step * kLine;
    const int size = min(tile.k_range.count - step * kLine, kLine);
    full.arrive_and_expect_tx((Config::kBoxes + row_boxes) * kBoxBytes);
#pragma unroll
    for (int box = 0; box < Config::kBoxes; ++box) {
      load_rows(p.sorted, stage.bytes + box * kBoxBytes,
                (tile.n_tile * Config::kBoxes + box) * kLine, first, size, full);
    }
#pragma unroll
    for (int box = 0; box < kGatheredBoxes; ++box) {
      if (box >= row_boxes) continue;
      load_rows(p.gathered, stage.rows()[box * kLine], tile.first_row + box * kLine, first, size,
                full);
    }
  }

  // A thread copies one chunk of each box, for one k in each 16.
  __device__ __forceinline__ void gather(const WeightGradTile& tile, Pipeline<Config>& pipeline,
                                         typename Config::Cursor& cursor, int thread) const {
    static_assert(Config::kGatherThreads / 8 == kMmaK);
    constexpr int kPasses = kLine / kMmaK;
    const int chunk = thread % 8, row_bytes = kElementBytes * p.grad.gathered_width;
    const char* x = static_cast<const char*>(p.grad.gathered.data) +
                    kElementBytes * tile.first_row + 16 * chunk;
    const int columns = tile.rows - 8 * chunk;  // from this thread's first to the tile's last
    // The eight threads of a line share its tokens for two steps. They read them two steps ahead,
    // because a load returns only after the copies before it.
    const auto token_for = [&](int step) {
      const int k = step * kLine + chunk * kMmaK + thread / 8;
      return k < tile.k_range.count ? p.grad.row_tokens[tile.k_range.start + k] : -1;
    };
    int tokens, next_tokens = token_for(0);
#pragma unroll 1
    for (int step = 0; step < steps(tile); cursor.pass_step(step++, skips(tile))) {
      const uint32_t target =
          gather_target(pipeline, thread) + cursor.index() * sizeof(typename Config::Stage);
      if (step % 2 == 0) tokens = next_tokens, next_tokens = token_for(step + 2);
      pipeline.await_empty(cursor);
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        const int token = __shfl_sync(kWholeWarp, tokens, step % 2 * kPasses + i, 8);
#pragma unroll
        for (int box = 0; box < kGatheredBoxes; ++box) {
          // Columns past the tile's last keep stale values, whose results are never stored.
          if (box * kLine >= columns || i * kMmaK >= shape_k(tile) - step * kLine) continue;
          copy_chunk(target + box * kBoxBytes + i * kMmaK * kLineBytes, x + box * kLineBytes,
                     max(token, 0), row_bytes, token < 0 ? 0 : 16);
        }
      }
      arrive_after_copies(pipeline.full[cursor.index()]);
    }
  }
};

template <class Config>
Status describe_operands(WeightGradKernelParams* p, const WeightGradParams& grad) {
  p->grad = grad;
  p->tiling = {Config::kRows, kLine, ceil_div(grad.sorted_width, Config::kBoxes * kLine)};
  p->expert_tiles = p->tiling.tiles(grad.gathered_width);
  const auto describe = [&](CUtensorMap* map, Floats operand, int columns) {
    return row_map(map, operand.data, grad.segments.rows, columns, columns, kLine);
  };
  return first_failure(
      {describe(&p->sorted, grad.sorted, grad.sorted_width),
       grad.row_tokens ? Status{} : describe(&p->gathered, grad.gathered, grad.gathered_width)});
}

template <class Format, class Config>
struct WeightGradEpilogue : NoEpilogueSteps {
  using Params = WeightGradKernelParams;
  using T = typename Format::Element;

  static Status describe(Params* p, const WeightGradParams& grad) {
    const uint64_t experts = grad.segments.experts, size = grad.matrix_size();
    const uint64_t width = grad.sorted_first ? grad.gathered_width : grad.sorted_width;
    return first_failure(
        {describe_operands<Config>(p, grad),
         encode(&p->out, grad.out.data,
                {{width, 1, kLine}, {size / width, width, kLine}, {experts, size, 1}})});
  }

  const Params& p;

  __device__ explicit WeightGradEpilogue(const Params& params) : p(params) {}

  template <class Accumulators>
  __device__ __forceinline__ void finish(const Tile& tile, Pipeline<Config>& pipeline,
                                         typename Config::Cursor end, int consumer,
                                         Accumulators& acc) const {
    const int stage = pipeline.output_stage(end, consumer);
    Line* output = pipeline.stages[stage].output();
    if (p.grad.sorted_first) {
      store_sorted_first(acc, tile.rows, output);
    } else {
      store_to_shared<T>(Activation{}, acc, tile.rows, output, Config::kRows);
    }
    pipeline.hand_to_storer(stage);
  }

  __device__ __forceinline__ void store(const Tile& tile, Storer<Config>& storer) const {
    storer.store_outputs([&](int consumer, const Line* output) {
      for (int box = 0; box < kConsumerBoxes; ++box) {
        const int s = (tile.n_tile * Config::kBoxes + consumer * kConsumerBoxes + box) * kLine;
        for (int line = 0; line < tile.rows && s < p.grad.sorted_width; line += kLine) {
          const int g = tile.first_row + line;
          cute::SM90_TMA_STORE_3D::copy(&p.out, output[box * Config::kRows + line],
                                        p.grad.sorted_first ? g : s, p.grad.sorted_first ? s : g,
                                        tile.expert);
        }
      }
    });
  }

 private:
  // Each column of the sorted operand gets a line, in boxes of 64 lines.
  template <class Accumulators>
  __device__ __forceinline__ static void store_sorted_first(const Accumulators& acc, int columns,
                                                            Line* output) {
#pragma unroll
    for (int column = 0; column < Config::kRows; column += 16) {
      if (column % kLine == 0 && column >= columns) break;
#pragma unroll
      for (int box = 0; box < kConsumerBoxes; ++box) {
        store_16_columns<T>(output + box * Config::kRows + column / kLine * kLine, column % kLine,
                            threadIdx.x, [&](int i) { return acc[box][column / 2 + i]; });
      }
    }
  }
};

// A float32 tile would fill all the stages, so it goes to memory straight from the registers, while
// the next tile's steps arrive. L2 does the adding, and each element gets one add.
template <class Format, class Config>
struct MainGradEpilogue : NoEpilogueSteps {
  using Params = WeightGradKernelParams;
  static constexpr bool kUsesLastStages = false, kHasStorer = false;

  static Status describe(Params* p, const WeightGradParams& grad) {
    return describe_operands<Config>(p, grad);
  }

  const Params& p;

  __device__ explicit MainGradEpilogue(const Params& params) : p(params) {}

  template <class Accumulators>
  __device__ __forceinline__ void finish(const WeightGradTile& tile, Pipeline<Config>&,
                                         typename Config::Cursor, int consumer,
                                         Accumulators& acc) const {
    if (p.grad.adds && tile.k_range.count == 0) return;
    const unsigned thread = read_thread_index();
    const int s = (tile.n_tile * Config::kBoxes + consumer * kConsumerBoxes) * kLine +
                  thread % kGroupThreads / 32 * 16;
    float* matrix = static_cast<float*>(p.grad.out.data) + tile.expert * p.grad.matrix_size();
    if (p.grad.sorted_first) {
      write<true>(acc, matrix, s, tile.first_row, tile.rows, thread % 32);
    } else {
      write<false>(acc, matrix, s, tile.first_row, tile.rows, thread % 32);
    }
  }

 private:
  // Lanes trade values until each has four that are adjacent in memory.
  __device__ __forceinline__ static void trade(float& low, float& high, unsigned lane, int bit) {
    const bool is_upper = lane & bit;
    const float other = __shfl_xor_sync(kWholeWarp, is_upper ? low : high, bit);
    low = is_upper ? other : low, high = is_upper ? high : other;
  }

  // The warp's columns of the sorted operand begin at `s`, and the tile's of the other at `g`.
  template <bool kSortedFirst, class Accumulators>
  __device__ __forceinline__ void write(const Accumulators& acc, float* matrix, int s, int g,
                                        int rows, unsigned lane) const {
    const int64_t width = kSortedFirst ? p.grad.gathered_width : p.grad.sorted_width;
    s += kSortedFirst ? lane / 4 + lane % 2 * 8 : lane / 16 * 4 + lane / 8 % 2 * 8;
    g += kSortedFirst ? lane / 2 % 2 * 4 : lane % 4 * 2 + lane / 4 % 2;
    float* out = matrix + (kSortedFirst ? s * width + g : g * width + s);
#pragma unroll
    for (int j = 0; j < Config::kRows / 8; ++j, out += kSortedFirst ? 8 : 8 * width) {
      if (8 * j >= rows) break;
#pragma unroll
      for (int box = 0; box < kConsumerBoxes; ++box) {
        float4 v{acc[box][4 * j], acc[box][4 * j + 1], acc[box][4 * j + 2], acc[box][4 * j + 3]};
        if (kSortedFirst) {
          trade(v.x, v.z, lane, 1), trade(v.y, v.w, lane, 1);
        } else {
          trade(v.x, v.y, lane, 4), trade(v.z, v.w, lane, 4);
          trade(v.x, v.z, lane, 8), trade(v.y, v.w, lane, 8);
        }
        if (s + box * kLine < p.grad.sorted_width)
          put(out + box * kLine * (kSortedFirst ? width : 1), v);
      }
    }
  }

  __device__ __forceinline__ void put(float* target, float4 v) const {
    if (p.grad.adds) {
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(v.x),
                   "f"(v.y), "f"(v.z), "f"(v.w));
    } else {
      *reinterpret_cast<float4*>(target) = v;
    }
  }
};

}  // namespace

Status run_weight_grad(const WeightGradParams& params, const Gpu& gpu) {
  return with_half_type(params.sorted.dtype, [&](auto type) {
    using Format = OuterProduct<decltype(type)>;
    using Config = TileConfig<Format, kLine, WeightGradTile>;
    using Producer = WeightGradProducer<Config>;
    const char* name = "Hopper weight gradient";
    if (params.out.dtype == DType::kFloat32)
      return launch_gemm<Format, MainGradEpilogue, Config, Producer>(name, params, gpu);
    return launch_gemm<Format, WeightGradEpilogue, Config, Producer>(name, params, gpu);
  });
}

}  // namespace paddle_moe::sm90
