// What the Hopper kernels ask of a format, and what several formats share.
//
// A K step has one or two lines of each row, and a row of boxes for each line.
#pragma once

#include "kernels/arch/accumulators.cuh"
#include "kernels/arch/sm80/instructions.cuh"
#include "kernels/arch/sm90/tma.cuh"
#include "kernels/arch/sm90/wgmma.cuh"
#include "kernels/formats/boxes.h"

// This is for a long lambda. A call to one would serialise every wgmma of the kernel.
#define MOE_INLINE __attribute__((always_inline))

namespace paddle_moe::sm90 {

// This is for tokens of type T. dequantizing_sm90.cuh defines it for the formats in fragment order,
// and every other format has an sm90.cuh. It has:
//
//   kMostRows         of a tile, for which a consumer has registers
//   kLineK            the inputs that a line of x holds
//   kWeightBoxBytes   of one box in shared memory
//   kScaleBytes       of a step's scales in shared memory
//   kArrivals         that WeightCopy makes in each step
//   describe()        makes the TMA descriptor of the weights, if WeightCopy needs one
//   WeightCopy        load(): one thread copies a step's weights and scales
//   Mma               begin() and issue_step(): a consumer multiplies its two boxes
//   kQuantizesInput   if true, it also has gather_row_scale(), kMostSwappedRows and RowsOnM
//   kDequantizes      if true, with_fragments() picks its Fragments for few rows, on mma.sync or
//   not
//
// A warp is done with a step's stage once its wgmma have ended. A tile's first wgmma ignores its
// accumulators, but CUDA 12's ptxas serialises every wgmma if they have no value. So the grouped
// GEMM keeps its accumulators from tile to tile, and decode clears its few.
template <class T, class Format>
struct HopperFormat;

// The weights that a WeightCopy copies.
struct WeightTile {
  const CUtensorMap& map;
  const Weights& weights;
  MatrixShape shape;
  int expert, n_tile;
  bool is_shared = false;  // The cluster's other block has them too, so each copies half for both.
};

// A K step's operands, as addresses in shared memory.
struct Step {
  uint32_t boxes;       // [line][box]
  uint32_t rows;        // [line][row]
  uint32_t line_bytes;  // from one line's rows to the next line's
  uint32_t scales;
  bool is_first, is_last;
  int k_left;       // from this step on; only a weight's gradient shortens its last step
  int first_scale;  // the place of the first row's among the scales of quantised rows
  Variant variant;
  int lane_row = accumulator_column();  // the first of this lane's rows, if they are on N
};

template <int kCount, int kAcc>
__device__ __forceinline__ void clear_accumulators(float (&acc)[kConsumerBoxes][kAcc]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) acc[0][i] = acc[1][i] = 0.f;
}

// The base of an Mma whose first step overwrites the accumulators.
struct OverwritingMma {
  template <class Accumulators>
  __device__ __forceinline__ static void begin(Accumulators&) {}
};

// Fetching two lines at once costs an H200 up to 7% where the weights' bytes are the limit.
constexpr auto kFetchOneLine = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;

// Weights that are plain matrices come by TMA. kKMajor means [E,N,K].
template <bool kKMajor, int kBoxes>
struct TmaBoxes {
  const CUtensorMap& map;
  int expert;
  bool is_shared;
  WeightBox boxes[kBoxes];

  static constexpr int kAtOnce = kKMajor ? kConsumerBoxes : 1;  // the boxes of one copy

  // Experts and halves are dimensions of their own, so that no box runs on into the next one.
  static Status describe(CUtensorMap* map, const void* values, MatrixShape shape, int stack,
                         CUtensorMapL2promotion promotion) {
    const uint64_t k = shape.shape_k, n = shape.shape_n, halves = shape.halves;
    const Dimension experts{static_cast<uint64_t>(stack), k * n * halves, 1};
    if (kKMajor) {
      const uint32_t box_halves = halves, box_n = kAtOnce * kLine / halves;
      return encode(map, values,
                    {{k, 1, kLine}, {n, k, box_n}, {halves, n * k, box_halves}, experts},
                    promotion);
    }
    return encode(map, values, {{n, 1, kLine}, {halves, n, 1}, {k, halves * n, kLine}, experts},
                  promotion);
  }

  __device__ __forceinline__ explicit TmaBoxes(const WeightTile& tile)
      : map(tile.map), expert(tile.expert), is_shared(tile.is_shared) {
#pragma unroll
    for (int i = 0; i < kBoxes; ++i)
      boxes[i] = weight_box(tile.shape.halves == 2, tile.n_tile * kBoxes + i);
  }

  template <int kLines>
  __device__ __forceinline__ void load(int first_line, uint8_t* target, Barrier& full,
                                       uint64_t hint) const {
#pragma unroll
    for (int i = 0; i < kLines * kBoxes; i += kAtOnce) {
      const auto [n, half] = boxes[i % kBoxes];
      const int k = (first_line + i / kBoxes) * kLine;
      auto* barrier = reinterpret_cast<uint64_t*>(&full);
      const int at[] = {kKMajor ? k : n, kKMajor ? n : half, kKMajor ? half : k};
      uint8_t* box = target + i * kBoxBytes;
      if (!is_shared) {
        cute::SM90_TMA_LOAD_4D::copy(&map, barrier, hint, box, at[0], at[1], at[2], expert);
      } else if (i / kConsumerBoxes % 2 == rank_in_cluster()) {
        cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&map, barrier, kBothBlocks, hint, box, at[0], at[1],
                                               at[2], expert);
      }
    }
  }
};

}  // namespace paddle_moe::sm90
