// The epilogue of a format that quantises its input. It can quantise its output for the next GEMM,
// and it also finishes the tiles whose rows lie on the M side.
#pragma once

#include "kernels/gemm/sm90/activation_epilogue.cuh"

namespace paddle_moe::sm90 {

template <class Format, class Config>
struct QuantizingEpilogue : ActivationEpilogue<Format, Config> {
  using Base = ActivationEpilogue<Format, Config>;
  using Base::Base;
  using Base::p;
  using T = typename Format::Element;
  using Cursor = typename Config::Cursor;

  // With rows on M, acc[box / 2] holds two boxes side by side along N.
  using AccumulatorsOnM = float[2][kLine];
  static constexpr int kBoxAcc = kLine / 2;

  // In a consumer's output each box has kLine lines. Those of the rows on N follow those on M.
  static constexpr int kSwappedAt = Config::kBoxes * kLine;
  static_assert(Format::kMostSwappedRows == kLine &&
                (kSwappedAt + kConsumerBoxes * kLine) * kLineBytes <=
                    sizeof(typename Config::Stage));

  template <class Accumulators>
  __device__ __forceinline__ void finish(const Tile& tile, Pipeline<Config>& pipeline, Cursor end,
                                         int consumer, Accumulators& acc) const {
    const int stage = pipeline.output_stage(end, consumer);
    this->activate(tile, consumer, acc, pipeline.stages[stage].output() + kSwappedAt, kLine);
    if (p.gemm.quantized_out.values) quantize(tile, pipeline, end);
    pipeline.hand_to_storer(stage);
  }

  template <class Accumulators>
  __device__ __forceinline__ void finish_rows_on_m(const Tile& tile, Pipeline<Config>& pipeline,
                                                   Cursor end, int consumer,
                                                   Accumulators& acc) const {
    const int stage = pipeline.output_stage(end, consumer);
    Line* output = pipeline.stages[stage].output();
    if (p.gemm.w.variant.has_column_scales)
      for_each_column_on_m(tile, acc.on_m, ColumnScales{p.gemm.w.scales});
    if (p.gemm.bias.data) for_each_column_on_m(tile, acc.on_m, ColumnBias<T>{p.gemm.bias.data});
    activate_on_m(acc.on_m, output);
    if (p.gemm.quantized_out.values) quantize_on_m(tile, consumer, output);
    if (tile.rows > Config::kRows) {
      finish(rows_from(tile, Config::kRows), pipeline, end, consumer, acc.folded);
    } else {
      pipeline.hand_to_storer(stage);
    }
  }

  __device__ __forceinline__ void store(const Tile& tile, Storer<Config>& storer) const {
    storer.store_outputs([&](int consumer, const Line* output) {
      if (p.gemm.quantized_out.values) return;  // The consumers have stored it.
      // A consumer has all boxes for some of the rows on M, and some boxes for all rows on N.
      const bool has_on_m = tile.rows > Format::kMostSwappedRows;
      if (has_on_m)
        this->store_boxes(rows_from(tile, consumer * kLine), 0, Config::kBoxes, output, kLine);
      const Tile swapped = rows_from(tile, has_on_m ? Config::kRows : 0);
      if (swapped.rows > 0) {
        this->store_boxes(swapped, consumer * kConsumerBoxes, kConsumerBoxes, output + kSwappedAt,
                          kLine);
      }
    });
    announce_rows(p.gemm, tile);
  }

 private:
  // Up to kLine of the tile's rows.
  __device__ __forceinline__ static Tile rows_from(const Tile& tile, int first) {
    return {tile.expert, tile.first_row + first, min(tile.rows - first, kLine), tile.n_tile};
  }

  // The columns that share a scale make a block. A gated tile has one block, and another has two.
  __device__ int blocks() const { return is_gated(p.gemm.activation) ? 1 : 2; }

  // Eight lanes quantise one block of a row.
  __device__ __forceinline__ void quantize_row(const Tile& tile, int block, int row_in_tile,
                                               const Line* lines, int line) const {
    const int lane = threadIdx.x % kBlockLanes;
    quantize_block(read_from_shared<T>(lines, line, lane % 4), p.gemm.quantized_out.is_ue8m0)
        .write(p.gemm.quantized_out, row_in_tile < tile.rows ? tile.first_row + row_in_tile : -1,
               (tile.n_tile * blocks() + block) * kScaleBlock + lane * kLaneValues, p.gemm.shape_n);
  }

  // Both consumers take part, because a gated block has a line from each.
  __device__ __forceinline__ void quantize(const Tile& tile, Pipeline<Config>& pipeline,
                                           Cursor end) const {
    const bool gated = is_gated(p.gemm.activation);
    const int line = threadIdx.x % kBlockLanes / 4;
    pipeline.sync_consumers();
#pragma unroll 1
    for (int block = 0; block < blocks(); ++block) {
      const Line* lines =
          pipeline.stages[pipeline.output_stage(end, gated ? line : block)].output() + kSwappedAt +
          (gated ? 0 : line) * kLine;
#pragma unroll
      for (int first = 0; first < Format::kMostSwappedRows;
           first += Config::kConsumerThreads / kBlockLanes) {
        if (first >= tile.rows) break;
        const int row = first + threadIdx.x / kBlockLanes;
        quantize_row(tile, block, row, lines, row);
      }
    }
    pipeline.sync_consumers();
  }

  // A warp quantises the 16 rows that it has stored itself.
  __device__ __forceinline__ void quantize_on_m(const Tile& tile, int consumer,
                                                const Line* output) const {
    const int line = threadIdx.x % kBlockLanes / 4;
    __syncwarp();
#pragma unroll 1
    for (int block = 0; block < blocks(); ++block) {
      const Line* lines = output + (2 * block + line * p.gemm.halves()) * kLine;
#pragma unroll
      for (int pass = 0; pass < 4; ++pass) {
        const int row = threadIdx.x / 32 % 4 * 16 + pass * 4 + threadIdx.x % 32 / kBlockLanes;
        quantize_row(tile, block, consumer * kLine + row, lines, row);
      }
    }
  }

  // The counterpart of for_each_column().
  template <class Columns>
  __device__ __forceinline__ void for_each_column_on_m(const Tile& tile, AccumulatorsOnM& acc,
                                                       Columns columns) const {
    const GemmParams& gemm = p.gemm;
    const int first_column = read_thread_index() % 4 * 2;
    const auto* of_expert = columns.values() + tile.expert * gemm.columns();
#pragma unroll
    for (int index = 0; index < Config::kBoxes; ++index) {
      const WeightBox box =
          weight_box(is_gated(gemm.activation), tile.n_tile * Config::kBoxes + index);
      // The branch also keeps the loads of all boxes from being in flight at once, which would
      // spill.
      if (box.first_n >= gemm.shape_n) break;
#pragma unroll
      for (int i = 0; i < kBoxAcc / 2; ++i) {
        const int n = box.first_n + first_column + i / 2 * 8 + i % 2;
        const float value = n < gemm.shape_n ? float(of_expert[box.half * gemm.shape_n + n]) : 0.f;
        float* both_rows = acc[index / 2] + index % 2 * kBoxAcc + i / 2 * 4 + i % 2;
        columns.apply(both_rows[0], value), columns.apply(both_rows[2], value);
      }
    }
  }

  // Stores box b's activations to the 64 lines from output[64·b].
  __device__ __forceinline__ void activate_on_m(const AccumulatorsOnM& acc, Line* output) const {
    const unsigned thread = read_thread_index();
    with_activation<FastMath>(p.gemm.activation, [&](auto function) {
#pragma unroll
      for (int box = 0; box < Config::kBoxes; box += function.kGated ? 2 : 1) {
#pragma unroll
        for (int column = 0; column < kLine; column += 16) {
          const float *gate = acc[box / 2] + box % 2 * kBoxAcc + column / 2,
                      *up = acc[box / 2] + kBoxAcc + column / 2;
          store_16_columns<T>(output + box * kLine, column, thread,
                              [&](int i) { return function.value(gate[i], up[i]); });
        }
      }
    });
  }
};

}  // namespace paddle_moe::sm90
