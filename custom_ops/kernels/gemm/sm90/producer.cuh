// The grouped GEMM's inputs: which tile comes next, and how its weights and rows reach a stage.
#pragma once

#include <algorithm>

#include "kernels/common/l2.cuh"
#include "kernels/gemm/scheduler.cuh"
#include "kernels/gemm/sm90/pipeline.cuh"

namespace paddle_moe::sm90 {

// CUDA 12 would align the descriptors to only 64 bytes.
struct alignas(128) KernelParams {
  CUtensorMap weights;
  CUtensorMap x;         // unused when rows are gathered
  CUtensorMap folded_x;  // the same, with a box of just the folded rows
  CUtensorMap out;
  CUtensorMap adapter_weights, adapter_x;
  GemmParams gemm;
  Tiling tiling;
  uint64_t weight_hint, out_hint;
  Bytes prefetched;
  bool gathered, gathers_scales;
  bool skips;         // see StageCursor
  int row_box;        // the rows of one TMA load
  int awaited_tiles;  // along N, in the GEMM before
  int k_steps;        // at least one for each consumer, whose output takes a step's stage
  int own_steps;      // The adapter's follow them.
};

template <class Format, class Config>
struct GroupedProducer {
  static constexpr bool kQuantizedRows = Format::kQuantizesInput;
  static constexpr int kXBytes = kLineBytes / Format::kLineK;  // of an element
  static constexpr bool kClaimsEarly = false;  // Late claims balance the load between blocks.

  // `has_even_steps` says that a tile's rows do not change how many stages it passes through.
  static Status describe(KernelParams* p, const GemmParams& gemm, bool has_even_steps) {
    constexpr int kTileColumns = Config::kBoxes * kLine;
    p->gemm = gemm;
    p->gathered = gemm.row_tokens != nullptr;
    p->gathers_scales = kQuantizedRows && (p->gathered || !gemm.x_scales.is_by_block());
    // Quantised rows are fastest on the M side, so all their tiles but the last are whole.
    p->tiling = {Config::kRows, kQuantizedRows ? Config::kRows : Config::kRowStep,
                 ceil_div(gemm.shape_n, kTileColumns / gemm.halves())};
    const int mean_rows = gemm.segments.mean_rows();
    p->tiling.sharing = sharing(*p, has_even_steps);
    if constexpr (kQuantizedRows) p->tiling.short_rows = Format::kMostSwappedRows;
    p->tiling.folded_rows = Config::kFoldedRows;
    // Large boxes take the producer fewer instructions, but pad a short tile with more zeros.
    constexpr int kLargestBox = Config::kRows & -Config::kRows;
    p->row_box = mean_rows >= kLargestBox ? kLargestBox : Config::kRowBox;
    // Weights that one tile reads would only push the rows out of L2.
    const bool evicts_weights = gemm.evicts_weights || mean_rows <= Config::kRows / 2;
    p->weight_hint = evicts_weights ? kEvictFirst : kEvictNormal;
    p->out_hint = gemm.keeps_out ? kEvictLast : kEvictNormal;
    p->prefetched = first_weights(gemm);
    p->awaited_tiles = ceil_div(gemm.awaited_columns, kTileColumns);
    p->own_steps = std::max(ceil_div(gemm.shape_k, Format::kLineK), +Config::kConsumers);
    p->k_steps = p->own_steps + ceil_div(gemm.adapter.rank, kLine);
    p->skips = has_even_steps && mean_rows > Config::kRows / 2 &&
               p->k_steps >= Config::Cursor::kLeastStepsToSkip;
    const int rows = gemm.segments.rows, n = gemm.shape_n;
    const int k = gemm.shape_k * kXBytes / kElementBytes;
    const auto describe_x = [&](CUtensorMap* map, int box) {
      return p->gathered || box == 0 ? Status{} : row_map(map, gemm.x.data, rows, k, k, box);
    };
    return first_failure(
        {Format::describe(&p->weights, gemm.w, gemm.shape(), gemm.segments.experts),
         row_map(&p->out, gemm.out.data, rows, n, n, Config::kRowBox),
         describe_x(&p->x, p->row_box), describe_x(&p->folded_x, Config::kFoldedRows),
         gemm.adapter.rank ? describe_adapter(p, gemm.of_adapter()) : Status{}});
  }

  static Status describe_adapter(KernelParams* p, const GemmParams& steps) {
    const int rank = steps.shape_k;
    return first_failure(
        {Format::describe(&p->adapter_weights, steps.w, steps.shape(), steps.segments.experts),
         row_map(&p->adapter_x, steps.x.data, steps.segments.rows, rank, rank, p->row_box)});
  }

  // A cluster reads one of its operands from L2 only once, which pays in long tiles of large
  // experts. Its blocks must stay in step, so tiles whose steps depend on their rows share only
  // rows.
  static Sharing sharing(const KernelParams& p, bool has_even_steps) {
    constexpr int kLeastWidth = 768;
    if (!Config::kMayCluster || p.tiling.n_tiles % 2 ||
        p.gemm.segments.mean_rows() <= Config::kRows ||
        std::min(p.gemm.shape_k, p.gemm.shape_n) < kLeastWidth) {
      return Sharing::kNone;
    }
    if (has_even_steps) return Sharing::kWeights;
    return p.gathered ? Sharing::kNone : Sharing::kRows;
  }

  // A GEMM that gathers comes after the plan, during which the memory would rest. If memory is its
  // limit and most experts have rows, it fetches the first weights meanwhile.
  static Bytes first_weights(const GemmParams& gemm) {
    const int mean_rows = gemm.segments.mean_rows();
    if (!gemm.row_tokens || gemm.starts_early || mean_rows < 2 || mean_rows > 64) return {};
    const int64_t boxes =
        gemm.segments.experts * gemm.columns() / kLine * (gemm.shape_k / Format::kLineK);
    return {gemm.w.values, int(std::min<int64_t>(boxes * Format::kWeightBoxBytes, 16 << 20))};
  }

  static int64_t most_tiles(const KernelParams& p) {
    return p.tiling.most_tiles(p.gemm.segments.rows, p.gemm.segments.experts);
  }

  const KernelParams& p;

  __device__ bool starts_early() const { return p.gemm.starts_early || p.gemm.awaited_rows; }
  __device__ Bytes prefetched() const { return p.prefetched; }
  __device__ bool gathers() const { return p.gathered || p.gathers_scales; }
  __device__ int first_scale(const Tile& tile) const {
    return p.gathers_scales ? 0 : tile.first_row % 4;
  }
  __device__ int32_t* tile_counter() const { return p.gemm.tile_counter; }
  __device__ int steps(const Tile&) const { return p.k_steps; }
  __device__ bool skips(const Tile&) const { return p.skips; }
  __device__ int shape_k(const Tile&) const { return p.gemm.shape_k; }

  __device__ void prefetch_descriptors() const {
    if (!Format::kDequantizes) cute::prefetch_tma_descriptor(&p.weights);
    cute::prefetch_tma_descriptor(&p.out);
    if (!p.gathered) cute::prefetch_tma_descriptor(&p.x);
  }

  __device__ __forceinline__ Tile find(Scheduler& scheduler, int number) const {
    return scheduler.find(p.gemm.segments, p.tiling, number);
  }

  // Waits until the GEMM before has written the expert's rows: see GemmParams::follow(). This
  // cannot deadlock, because this launch begins only once every block of that one runs. If that one
  // counts nothing, as on the portable back end, this waits for its end.
  __device__ __forceinline__ void await_inputs(const Tile& tile,
                                               const Barrier& earlier_ended) const {
    for (WaitLimit limit; p.gemm.awaited_rows && !has_passed(earlier_ended, 0); limit.spend()) {
      const int all = p.gemm.segments.count(tile.expert) * p.awaited_tiles;
      int finished;
      asm volatile("ld.acquire.gpu.s32 %0, [%1];"
                   : "=r"(finished)
                   : "l"(p.gemm.awaited_rows + tile.expert)
                   : "memory");
      if (finished == all) {
        asm volatile("fence.proxy.async.global;" ::: "memory");
        return;
      }
    }
  }

  // The producer's part: the weights, and any rows and scales that are not gathered. One thread
  // must issue a step in less time than the step takes, so all that can be is worked out before.
  __device__ __forceinline__ void load(const Tile& tile, Pipeline<Config>& pipeline,
                                       typename Config::Cursor& cursor) const {
    const bool shares_weights = Config::kMayCluster && tile.shares_weights;
    const bool shares_rows = pipeline.is_clustered() && !shares_weights;
    const typename Format::template WeightCopy<Config::kBoxes, 1> weights(
        WeightTile{p.weights, p.gemm.w, p.gemm.shape(), tile.expert, tile.n_tile, shares_weights});
    const int all_rows = p.gathered ? 0 : tile.rows, box = p.row_box;
    const int folded = Config::kFoldedRows ? max(all_rows - Config::kRows, 0) : 0;
    const int rows = all_rows - folded;
    const bool loads_scales = kQuantizedRows && !p.gathers_scales;
    const int scale_bytes = loads_scales ? (first_scale(tile) + all_rows + 3) / 4 * 16 : 0;
    const int lines = ((rows + box - 1) & -box) + (folded ? Config::kFoldedRows : 0);
    const int other_bytes = lines * kLineBytes + scale_bytes;
    const float* scales = p.gemm.x_scales.data + (tile.first_row & -4);
    // A single block of K still takes two steps, of which the second has only zeros.
    const uint32_t scale_stride = p.gemm.shape_k > kScaleBlock ? p.gemm.x_scales.block_stride : 0;
#pragma unroll 1
    for (int step = 0; step < p.own_steps; cursor.pass_step(step++, skips(tile))) {
      auto& stage = pipeline.await_empty(cursor);
      Barrier& full = pipeline.full[cursor.index()];
      weights.load(step, stage.bytes, stage.scales(), full, other_bytes, p.weight_hint);
      const auto copy_boxes = [&](int first, int stride, auto&& copy) {
#pragma unroll 1
        for (int row = first; row < rows; row += stride)
          copy(stage.rows()[row], tile.first_row + row, min(rows - row, box));
      };
      if (shares_rows) {
        copy_boxes(rank_in_cluster() * box, 2 * box, [&](void* target, int first, int size) {
          multicast_rows(p.x, target, step * kLine, first, size, full);
        });
      } else {
        copy_boxes(0, box, [&](void* target, int first, int size) {
          load_rows(p.x, target, step * kLine, first, size, full);
        });
      }
      if (folded) {
        load_rows(p.folded_x, stage.rows()[Config::kRows], step * kLine,
                  tile.first_row + Config::kRows, folded, full);
      }
      if (loads_scales) load_bytes(stage.scales(), scales, scale_bytes, full, kEvictNormal);
      scales += scale_stride;
    }
    if constexpr (Config::kIsPlain) load_adapter(tile, pipeline, cursor);
  }

  // The adapter's rows are sorted, so they come by TMA even if x's are gathered.
  __device__ __forceinline__ void load_adapter(const Tile& tile, Pipeline<Config>& pipeline,
                                               typename Config::Cursor& cursor) const {
#pragma unroll 1
    for (int step = p.own_steps; step < p.k_steps; cursor.pass_step(step++, skips(tile))) {
      const typename Format::template WeightCopy<Config::kBoxes, 1> weights(
          WeightTile{p.adapter_weights, p.gemm.w, p.gemm.shape(), tile.expert, tile.n_tile});
      auto& stage = pipeline.await_empty(cursor);
      Barrier& full = pipeline.full[cursor.index()];
      const int line = step - p.own_steps, box = p.row_box;
      weights.load(line, stage.bytes, nullptr, full, ((tile.rows + box - 1) & -box) * kLineBytes,
                   kEvictNormal);
#pragma unroll 1
      for (int row = 0; row < tile.rows; row += box) {
        load_rows(p.adapter_x, stage.rows()[row], line * kLine, tile.first_row + row,
                  min(tile.rows - row, box), full);
      }
    }
  }

  // The gatherers' part: each row's token, straight from x, with eight threads to a line. They also
  // bring those scales of quantised rows that no bulk copy can.
  __device__ __forceinline__ void gather(const Tile& tile, Pipeline<Config>& pipeline,
                                         typename Config::Cursor& cursor, int thread) const {
    constexpr int kPassRows = Config::kGatherThreads / 8;
    constexpr int kPasses = (Config::kRows + Config::kFoldedRows) / kPassRows;
    static_assert(kPassRows == Config::kRowStep);
    const int row_bytes = kXBytes * p.gemm.shape_k;
    // Padding repeats the last row. Counting back from it leaves the compiler no offsets that it
    // could hold between tiles, and spill.
    const auto token_of = [&](int own_row, int further) {
      const int last = tile.rows - 1,
                row = tile.first_row + last - max(last - own_row - further, 0);
      return p.gemm.row_tokens ? p.gemm.row_tokens[row] : row;
    };
    int tokens[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) tokens[i] = token_of(thread / 8, i * kPassRows);
    const int scaled_token = kQuantizedRows ? token_of(thread, 0) : 0;
#pragma unroll 1
    for (int step = 0; step < p.own_steps; cursor.pass_step(step++, skips(tile))) {
      // Past K it writes zeros. The weights are zero there, but 0 times a stale NaN is NaN.
      const int offset = step * kLineBytes + 16 * (thread % 8);
      const bool inside = offset < row_bytes;
      const char* x = static_cast<const char*>(p.gemm.x.data) + (inside ? offset : 0);
      // A stride that may change keeps the compiler from holding every row's offset, and spilling.
      const int stride = inside ? row_bytes : 0;
      const uint32_t target =
          gather_target(pipeline, thread) + cursor.index() * sizeof(typename Config::Stage);
      auto& stage = pipeline.await_empty(cursor);
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        if (i * kPassRows >= tile.rows || !p.gathered) continue;
        copy_chunk(target + i * kPassRows * kLineBytes, x, tokens[i], stride, inside ? 16 : 0);
      }
      if constexpr (kQuantizedRows) {
        Format::gather_row_scale(p.gemm.x_scales, p.gemm.shape_k, scaled_token, step,
                                 stage.scales(), thread);
        if (tile.rows > Config::kRows && thread % 8 == 0) {
          Format::gather_row_scale(p.gemm.x_scales, p.gemm.shape_k, tokens[kPasses - 1], step,
                                   stage.scales(), Config::kRows + thread / 8);
        }
      }
      arrive_after_copies(pipeline.full[cursor.index()]);
    }
#pragma unroll 1
    for (int step = p.own_steps; Config::kIsPlain && step < p.k_steps;
         cursor.pass_step(step++, skips(tile))) {
      pipeline.await_empty(cursor);
      arrive_after_copies(pipeline.full[cursor.index()]);
    }
  }
};

// The other side of await_inputs(). The storer's warp calls this after it has stored a tile.
__device__ __forceinline__ void announce_rows(const GemmParams& p, const Tile& tile) {
  if (!p.finished_rows) return;
  if (cute::elect_one_sync()) {
    // So far it has waited only until the stores had read their stages.
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    asm volatile("red.release.gpu.add.s32 [%0], %1;" ::"l"(p.finished_rows + tile.expert),
                 "r"(tile.rows)
                 : "memory");
  }
  __syncwarp();
}

}  // namespace paddle_moe::sm90
