// kernel.cuh's GEMM with epilogues that move the pre-activation z: the forward writes it beside the
// activation, and the backward reads it and writes its gradient and the weighted activation.
//
// That is three times the output that one slot could stage. So after a tile's depth steps more
// slots pass through the ring, each with four pieces of kRowBox rows by 64 features. A piece has
// three planes: gate, up and activation. In the backward the loader fills the first two.
#pragma once

#include "kernels/gemm/sm90/training_epilogue.cuh"

namespace paddle_moe::sm90 {

// The forward reads its weights as stored, and the backward transposed.
template <class T, bool kBackward>
__global__ __launch_bounds__(kThreads,
                             1) void training_kernel(const __grid_constant__ TrainingParams p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const PieceSteps<kBackward> pieces{p};
  const bool gathers = p.gathered || p.row_weights;
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&p.weights);
    shared.init(gathers, kConsumerThreads);
  }
  const auto consumer = [&](int group) {
    StageCursor cursor;
    Accumulators acc = {};
    for_each_tile(shared, [&](const Tile& tile) {
      multiply<T, kBackward, false>(p, shared, group, cursor, tile.rows, acc);
      finish_in_pieces<T, kBackward>(p, shared, tile, group, cursor, acc);
    });
  };
  run_roles(
      shared, false, consumer, [&] { run_producer<kBackward>(p, shared, pieces); },
      [&] { pieces.run_storer(shared); },
      [&](int thread) {
        if (gathers) run_gatherer(p, shared, thread, pieces);
      });
}

template <class T, bool kBackward>
Status launch_training_gemm(const TrainingParams& params, int blocks, const Gpu& gpu) {
  const Grid grid{dim3(blocks), kThreads, sizeof(Shared)};
  const char* name = kBackward ? "Hopper backward GEMM" : "Hopper training GEMM";
  return launch(name, training_kernel<T, kBackward>, grid, gpu, params);
}

}  // namespace paddle_moe::sm90
