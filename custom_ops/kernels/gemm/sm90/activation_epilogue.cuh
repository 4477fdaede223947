// The epilogue of inference: out = activation(accumulators + bias).
//
// Every epilogue has Params and describe(), which the host fills them with; finish(), which the
// consumers call; store(), which the storer calls; and what NoEpilogueSteps has.
#pragma once

#include "kernels/gemm/sm90/accumulators.cuh"
#include "kernels/gemm/sm90/producer.cuh"

namespace paddle_moe::sm90 {

template <class Format, class Config>
struct ActivationEpilogue : NoEpilogueSteps {
  using Params = KernelParams;
  using T = typename Format::Element;
  using Cursor = typename Config::Cursor;

  static Status describe(Params* p, const GemmParams& gemm) {
    return GroupedProducer<Format, Config>::describe(p, gemm, kUsesLastStages);
  }

  const Params& p;

  __device__ explicit ActivationEpilogue(const Params& params) : p(params) {}

  template <class Accumulators>
  __device__ __forceinline__ void finish(const Tile& tile, Pipeline<Config>& pipeline, Cursor end,
                                         int consumer, Accumulators& acc) const {
    const int stage = pipeline.output_stage(end, consumer);
    activate(tile, consumer, acc, pipeline.stages[stage].output(), Config::kRows);
    pipeline.hand_to_storer(stage);
  }

  __device__ __forceinline__ void store(const Tile& tile, Storer<Config>& storer) const {
    storer.store_outputs([&](int consumer, const Line* output) {
      store_boxes(tile, consumer * kConsumerBoxes, kConsumerBoxes, output, Config::kRows);
    });
    announce_rows(p.gemm, tile);
  }

 protected:
  template <class Accumulators>
  __device__ __forceinline__ void activate(const Tile& tile, int consumer, Accumulators& acc,
                                           Line* output, int stride) const {
    const int first_box = tile.n_tile * Config::kBoxes + consumer * kConsumerBoxes;
    scale_columns<Format>(p.gemm, tile.expert, first_box, acc);
    if (p.gemm.bias.data) add_bias<T>(p.gemm, tile.expert, first_box, acc);
    store_to_shared<T>(p.gemm.activation, acc, tile.rows, output, stride, read_thread_index());
  }

  // Stores `count` of the tile's boxes, which lie `stride` lines apart. An up box has no output.
  __device__ __forceinline__ void store_boxes(const Tile& tile, int first, int count,
                                              const Line* output, int stride) const {
    const bool gated = is_gated(p.gemm.activation);
    for (int box = 0; box < count; box += p.gemm.halves()) {
      const int n = weight_box(gated, tile.n_tile * Config::kBoxes + first + box).first_n;
      if (n >= p.gemm.shape_n) break;
#pragma unroll
      for (int row = 0; row < Config::kRows; row += Config::kRowBox) {
        if (row >= tile.rows) break;
        store_rows(p.out, output[box * stride + row], n, tile.first_row + row,
                   min(tile.rows - row, +Config::kRowBox), p.out_hint);
      }
    }
  }
};

}  // namespace paddle_moe::sm90
