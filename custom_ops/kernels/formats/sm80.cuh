// What the sm80 kernels ask of a format, and how their warps share a tile.
//
// A K step has one or two lines of each row, and four boxes of weights for each line. A warp
// multiplies it in phases, each of a quarter of a line.
#pragma once

#include "kernels/arch/sm80/copies.cuh"
#include "kernels/formats/boxes.h"
#include "kernels/formats/sm80_stages.h"

namespace paddle_moe::sm80 {

// This is for tokens of type T. dequantizing_sm80.cuh defines it for the formats in fragment order,
// and every other format has an sm80.cuh. It has:
//
//   kStepK, kLines    the inputs of a step, and the lines of a row that hold them
//   kWeightBytes      of a step in shared memory, scales included
//   kQuantizesInput   if true, it also has RowScaleCopy and dequantize_chunk()
//   WeightCopy        load(): the block copies the next step's weights and scales
//   Mma               read() and multiply() for each of kPhases, and finish() after the last step
//
// With kReadsAhead, an Mma reads a phase before it multiplies the one before. It must be done with
// a stage once it has read the last phase.
template <class T, class Format, int kStepK = Format::kQuantizesInput ? kScaleBlock : kLine>
struct AmpereFormat;

// The same for narrow warps.
template <class T, class Format>
using NarrowFormat = AmpereFormat<T, Format, narrow_step_k(Format::kBits, Format::kQuantizesInput)>;

constexpr int kBoxes = 4, kLinePhases = 4;

// The weights that a WeightCopy copies.
struct WeightTile {
  const Weights& weights;
  MatrixShape shape;
  int expert, n_tile;
  int first_k, end_k;

  __device__ WeightBox box(int index) const {
    return weight_box(shape.halves == 2, n_tile * kBoxes + index);
  }
};

// A warp has fragments of 16 columns, and up to eight groups of 8 rows.
template <int kRowWarps>
struct WarpLayout {
  static constexpr int kFragments = kConsumerBoxes * kRowWarps;
  static constexpr int kRowStep = 16 * kRowWarps, kMostRows = 64 * kRowWarps;  // of a tile
  static constexpr int kBoxWarps = 4 / kRowWarps;  // along a box's columns

  // Fragment f lies in box first_box() + f % 2, from its column first_column() + 16 · (f / 2).
  __device__ static int first_box() { return threadIdx.x / 32 / kBoxWarps % 2 * kConsumerBoxes; }
  __device__ static int first_column() { return threadIdx.x / 32 % kBoxWarps * 16 * kRowWarps; }

  // The warps take turns at 16 rows, so that they share a short tile evenly.
  __device__ static int first_row() { return threadIdx.x / (kThreads / kRowWarps) * 16; }
  MOE_HOST_DEVICE static constexpr int row_offset(int group) {
    return group / 2 * kRowStep + group % 2 * 8;
  }

  using Accumulators = float[kFragments][32];
};

// A narrow warp has all rows, so no weight is dequantised twice. A wide one has half of them and
// twice the columns, so it reads less shared memory.
using Narrow = WarpLayout<1>;
using Wide = WarpLayout<2>;

// The lane's address for ldmatrix in 16 lines by two chunks. The four matrices go along the lines
// first, or along the chunks.
template <bool kLinesFirst>
__device__ __forceinline__ uint32_t lane_offset(int first_line, int first_chunk) {
  const unsigned lane = threadIdx.x % 32, inner = lane / 8 % 2, outer = lane / 16;
  return first_line * kLineBytes + swizzled(lane % 8 + 8 * (kLinesFirst ? inner : outer),
                                            first_chunk + (kLinesFirst ? outer : inner));
}

// Moves an address from lane_offset() along its line, by a number of chunks whose bits its first
// chunk lacks.
__device__ __forceinline__ uint32_t along_line(uint32_t address, int chunks) {
  return address ^ chunks * kChunkBytes;
}

// Reads a phase of a warp's fragments, from weights that lie in lines.
template <bool kKMajor, class Warp>
__device__ __forceinline__ void read_fragments(uint32_t boxes, int phase,
                                               uint32_t (&fragments)[Warp::kFragments][4]) {
  const int first_line = Warp::first_box() * kLine, column = Warp::first_column();
  const uint32_t first = boxes + (kKMajor ? lane_offset<true>(first_line + column, 0)
                                          : lane_offset<false>(first_line, column / 8));
#pragma unroll
  for (int f = 0; f < Warp::kFragments; ++f) {
    const int along = kKMajor ? phase : f / 2, across = kKMajor ? f / 2 : phase;
    load_matrices<!kKMajor>(
        along_line(first, 2 * along) + f % 2 * kBoxBytes + 16 * across * kLineBytes, fragments[f]);
  }
}

// Copies weights [E,N,K] of kBytes each.
template <int kBytes>
struct KMajorWeightCopy : KMajorCopy<kBoxes * kLine> {
  __device__ __forceinline__ explicit KMajorWeightCopy(const WeightTile& tile)
      : KMajorCopy(static_cast<const char*>(tile.weights.values) +
                       int64_t{tile.expert} * tile.shape.columns() * tile.shape.shape_k * kBytes,
                   tile.shape.shape_k * kBytes, tile.first_k * kBytes, tile.end_k * kBytes,
                   [&](unsigned line) {
                     const auto [first_n, half] = tile.box(line / kLine);
                     const int n = first_n + line % kLine;
                     return n < tile.shape.shape_n ? half * tile.shape.shape_n + n : -1;
                   }) {}
};

}  // namespace paddle_moe::sm80
