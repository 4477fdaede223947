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
    cute::prefetch_tma_descriptor(&p.out);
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

// A box is a square whose rows are lines.
template <class Element>
Status describe_out(WeightGradKernelParams* p, const WeightGradParams& grad) {
  constexpr uint32_t kSide = kLineBytes / sizeof(Element);
  const uint64_t experts = grad.segments.experts, size = grad.matrix_size();
  const uint64_t width = grad.sorted_first ? grad.gathered_width : grad.sorted_width;
  return encode<Element>(&p->out, grad.out.data,
                         {{width, 1, kSide}, {size / width, width, kSide}, {experts, size, 1}});
}

template <class Format, class Config>
struct WeightGradEpilogue : NoEpilogueSteps {
  using Params = WeightGradKernelParams;
  using T = typename Format::Element;

  static Status describe(Params* p, const WeightGradParams& grad) {
    return first_failure({describe_operands<Config>(p, grad), describe_out<uint16_t>(p, grad)});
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

// A float32 tile is four times what a stage can hold. So after its K steps, more stages pass
// through the pipeline, each with 32 of its rows. TMA adds them to main_grad, once for each
// element.
template <class Format, class Config>
struct MainGradEpilogue : NoEpilogueSteps {
  using Params = WeightGradKernelParams;
  using Stage = typename Config::Stage;
  static constexpr bool kUsesLastStages = false;
  static constexpr int kOutputThreads = Config::kConsumerThreads;
  static constexpr int kSide = kLineBytes / sizeof(float),
                       kSquares = Config::kBoxes * kLine / kSide;

  static Status describe(Params* p, const WeightGradParams& grad) {
    return first_failure({describe_operands<Config>(p, grad), describe_out<float>(p, grad)});
  }

  const Params& p;

  __device__ explicit MainGradEpilogue(const Params& params) : p(params) {}

  __device__ int steps(const WeightGradTile& tile) const {
    const bool adds_nothing = p.grad.adds && tile.k_range.count == 0;
    return tile.expert < 0 || adds_nothing ? 0 : ceil_div(tile.rows, kSide);
  }

  __device__ void load(const Tile& tile, int step, Stage&, Barrier& full) const {
    full.arrive();
    if (!p.grad.adds) return;
    // An add that missed L2 would hold its stage until memory had answered.
    for_each_square(tile, step, [&](int, int column, int row) {
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&p.out, column, row, tile.expert);
    });
  }

  template <class Accumulators>
  __device__ __forceinline__ void finish(const WeightGradTile& tile, Pipeline<Config>& pipeline,
                                         typename Config::Cursor& cursor, int /*consumer*/,
                                         Accumulators& acc) const {
    const int count = uniform(steps(tile));
#pragma unroll
    for (int step = 0; step < Config::kRows / kSide; ++step, ++cursor.count) {
      if (step == count) break;
      const uint32_t squares = shared_address(&pipeline.await_full(cursor));
      if (p.grad.sorted_first) {
        store_band<true>(acc, step, squares);
      } else {
        store_band<false>(acc, step, squares);
      }
      pipeline.hand_to_storer(cursor.index());
    }
  }

  __device__ __forceinline__ void store(const WeightGradTile& tile, Storer<Config>& storer) const {
    for (int step = 0; step < steps(tile); ++step, ++storer.cursor.count) {
      const Line* lines = storer.await(storer.cursor.index()).output();
      if (cute::elect_one_sync()) {
        for_each_square(tile, step, [&](int square, int column, int row) {
          store_floats(p.out, lines[square * kSide], column, row, tile.expert, p.grad.adds);
        });
        cute::tma_store_arrive();
        cute::tma_store_wait<0>();
      }
      __syncwarp();
      storer.pipeline.release_for(storer.cursor.index(), kOutputThreads / 32);
    }
  }

 private:
  // Calls f(square, its first column in the matrix, its first row).
  template <class F>
  __device__ __forceinline__ void for_each_square(const Tile& tile, int step, F&& f) const {
    const int g = tile.first_row + step * kSide;
#pragma unroll 1
    for (int square = 0; square < kSquares; ++square) {
      const int s = (tile.n_tile * kSquares + square) * kSide;
      if (s >= p.grad.sorted_width) break;
      f(square, p.grad.sorted_first ? g : s, p.grad.sorted_first ? s : g);
    }
  }

  // Each 32 columns of the sorted operand make a square of swizzled lines.
  template <bool kSortedFirst, class Accumulators>
  __device__ __forceinline__ static void store_band(const Accumulators& acc, int band,
                                                    uint32_t squares) {
    const unsigned thread = read_thread_index(), warp = thread / 32, lane = thread % 32;
    squares += (warp / 4 * 2 * kConsumerBoxes + warp / 2 % 2) * kSide * kLineBytes;
    const unsigned s = warp % 2 * 16 + lane / 4, g = lane % 4 * 2;
    const unsigned line = kSortedFirst ? s : g, column = kSortedFirst ? g : s;
    const uint32_t first = squares + line * kLineBytes + (4 * column ^ 16 * (line % 8));
#pragma unroll
    for (int n = 0; n < kConsumerBoxes * kSide / 2; ++n) {
      const int box = n / (kSide / 2), i = n % (kSide / 2);
      const int more_s = i / 2 % 2 * 8, more_g = i / 4 * 8 + i % 2;
      const int lines = kSortedFirst ? more_s : more_g, columns = kSortedFirst ? more_g : more_s;
      const uint32_t address = first ^ 4 * columns ^ 16 * (lines % 8);
      store_shared(at_shared<float>(address + (box * kLine + lines) * kLineBytes),
                   acc[box][band * kSide / 2 + i]);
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
