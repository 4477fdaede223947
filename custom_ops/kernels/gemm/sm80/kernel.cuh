// The sm80 GEMM kernel. Its blocks stay on their SMs, and take tiles of 256 columns by up to 128
// rows.
//
// A Problem says what is multiplied. It is the kernel's argument, and has:
//
//   Format, Warp       how the weights are loaded and multiplied
//   tiling, kRowStep   a tile's most rows; it costs as much as the next multiple of kRowStep
//   find(), copies()   a tile by its number, and the copies of its steps
//   kHasAdapter        whether a tile has a second pass, with the copies of the adapter's steps
//   finish()           the epilogue, which gets a Scratch in shared memory
//   tile_counter()     from which blocks claim tiles; without one, they take tiles in turn
#pragma once

#include <algorithm>

#include "kernels/arch/accumulators.cuh"
#include "kernels/common/backend.h"
#include "kernels/gemm/scheduler.cuh"
#include "kernels/gemm/sm80/epilogue.cuh"
#include "kernels/gemm/sm80/mainloop.cuh"

namespace paddle_moe::sm80 {

template <class Problem, class Format = typename Problem::Format,
          class Warp = typename Problem::Warp>
__global__ __launch_bounds__(kThreads, kMostBlocksPerSm<Format, Warp>) void gemm_kernel(
    const __grid_constant__ Problem p, const int stages, const int stage_bytes) {
  extern __shared__ __align__(kLineBytes) uint8_t bytes[];
  const Pipeline pipeline{shared_address(bytes), stages, stage_bytes};
  auto& scratch = *reinterpret_cast<typename Problem::Scratch*>(bytes + (stages - 1) * stage_bytes);
  int& number = *reinterpret_cast<int*>(bytes + stages * stage_bytes);
  await_earlier_kernels();

  Scheduler scheduler;
  typename Warp::Accumulators acc = {};
  Tile finished{-1};
  bool is_second_pass = false;
  for (int next = blockIdx.x;; next = number) {
    // A tile's first steps are on their way during the epilogue of the tile before.
    const Tile tile = p.find(scheduler, next);
    auto copies = p.copies(tile, next, is_second_pass);
    if (tile.expert >= 0) pipeline.fill_weights(copies.weights), pipeline.fill_rows(copies.rows);
    if (!Problem::kHasAdapter || !is_second_pass) {
      if (finished.expert >= 0) p.finish(finished, acc, scratch);
      if (tile.expert < 0) return;
#pragma unroll
      for (auto& of_fragment : acc) {
#pragma unroll
        for (float& each : of_fragment) each = 0.f;
      }
    }
    const bool is_last_pass = !Problem::kHasAdapter || is_second_pass;
    if constexpr (Problem::kHasAdapter) is_second_pass = !is_second_pass;
    with_mma_n<Problem::kRowStep, Problem::kRowStep, kMostRows<Format, Warp>>(
        tile.rows, [&](auto rows) {
          constexpr int kGroups = decltype(rows)::value / Warp::kRowStep * 2;
          const int claimed = multiply<Format, Warp, kGroups>(
              pipeline, copies, is_last_pass ? p.tile_counter() : nullptr, acc);
          if (is_last_pass && p.tile_counter()) next = claimed;
        });
    if (threadIdx.x == 0) number = is_last_pass ? next + gridDim.x : next;
    pipeline.drain();
    finished = tile;
  }
}

template <class Problem>
Status launch_gemm(const char* name, const Problem& p, long long most_tiles, const Gpu& gpu) {
  using Format = typename Problem::Format;
  using Warp = typename Problem::Warp;
  constexpr int kAfterStages = sizeof(int);
  static_assert(2 * stage_bytes<Format>(kMostRows<Format, Warp>) + kAfterStages <=
                kLeastSharedBytes);
  const int bytes =
      std::max<int>(stage_bytes<Format>(p.tiling.max_rows),
                    ceil_div(sizeof(typename Problem::Scratch), kLineBytes) * kLineBytes);
  const auto [blocks, stages] =
      Residency::of(kMostBlocksPerSm<Format, Warp>, usable_shared_bytes(gpu), bytes, kAfterStages);
  const Grid grid{dim3(std::min<long long>(most_tiles, blocks * gpu.sm_count)), kThreads,
                  size_t(stages) * bytes + kAfterStages};
  return launch(name, gemm_kernel<Problem>, grid, gpu, p, stages, bytes);
}

}  // namespace paddle_moe::sm80
