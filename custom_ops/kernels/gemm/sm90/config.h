// The kernel's fixed sizes and its arguments.
#pragma once

#include <cuda.h>

#include "kernels/gemm/backward.h"
#include "kernels/gemm/tiling.h"

namespace paddle_moe::sm90 {

// Everything in shared memory is lines of 64 elements, with the 128-byte swizzle.
constexpr int kLine = 64;
constexpr int kLineBytes = 128;

constexpr int kGroupThreads = 128;
constexpr int kConsumers = 2;      // warpgroups
constexpr int kConsumerBoxes = 2;  // of 64 weight columns, in each
constexpr int kWeightBoxes = kConsumers * kConsumerBoxes;
constexpr int kBoxBytes = kLine * kLineBytes;

constexpr int kMaxRows = 192;  // more would spill the sums
constexpr int kRowStep = 16;
constexpr int kRowBox = 32;  // the rows of one TMA copy
static_assert(kMaxRows % kRowBox == 0 && kRowBox % kRowStep == 0);

// FP8 needs registers for a step's own sums, and integers for their widened weights.
constexpr int most_rows(Format format) {
  return format == Format::kUnquantized ? kMaxRows : (format == Format::kFp8 ? 128 : 160);
}

// An FP8 tile of more rows has them on the M side: see fp8.cuh.
constexpr int kMostFp8RowsOnN = 64;

template <Format kFormat>
MOE_HOST_DEVICE bool has_rows_on_m(const Tile& tile) {
  return kFormat == Format::kFp8 && tile.rows > kMostFp8RowsOnN;
}

// The depth that a line of x holds.
constexpr int line_k(Format format) { return format == Format::kFp8 ? 2 * kLine : kLine; }

// Integer weights come as plain runs of bytes.
constexpr bool uses_weight_map(Format format) {
  return format == Format::kUnquantized || format == Format::kFp8;
}

// The weights of 64 features by that depth.
constexpr int box_bytes(Format format) {
  return kBoxBytes / (format == Format::kInt4 ? 4 : (format == Format::kInt8 ? 2 : 1));
}

constexpr int kEdge = 1 << 30;  // see row_map()

constexpr int kStages = 4;

struct KernelParams {
  CUtensorMap weights;
  CUtensorMap x;  // unused when rows are gathered
  CUtensorMap out;
  GemmParams gemm;
  Tiling tiling;
  bool gathered;
  int awaited_tiles;  // that the GEMM before has along its features
  int k_steps;        // at least kMathGroups: each group stages its output in one step's slot
};

// Where weight box `box` of a tile lies: gate and up of the same features go to one math group.
struct WeightBox {
  int first_n;
  int half;
};

MOE_HOST_DEVICE WeightBox weight_box(bool gated, int n_tile, int box) {
  const int index = n_tile * kWeightBoxes + box;
  return gated ? WeightBox{(index >> 1) * kLine, box & 1} : WeightBox{index * kLine, 0};
}

// For the two GEMMs that write, or read and rewrite, the pre-activation. Each array has the gate
// half and the up half.
struct TrainingParams : KernelParams {
  CUtensorMap z_in[2];   // only in the backward
  CUtensorMap z_out[2];  // the pre-activation, or its gradient
  Activation activation;
  const float* row_weights;
  float* dots;
};

struct WeightGradKernelParams {
  CUtensorMap sorted;
  CUtensorMap gathered;  // unused when it has row_tokens
  CUtensorMap out;
  WeightGradParams grad;
  Tiling tiling;  // whose "rows" are the gathered operand's columns
  int expert_tiles;
};

template <class T, bool kTransB, Format kFormat = Format::kUnquantized>
Status launch_gemm(const KernelParams& params, int blocks, const Gpu& gpu);

template <class T, bool kBackward>
Status launch_training_gemm(const TrainingParams& params, int blocks, const Gpu& gpu);

template <class T>
Status launch_weight_grad(const WeightGradKernelParams& params, int blocks, const Gpu& gpu);

}  // namespace paddle_moe::sm90
