// A block's walk along K, in the grouped GEMM and in decode. Every thread both copies and
// multiplies.
#pragma once

#include "kernels/formats/sm80.cuh"
#include "kernels/gemm/gemm.h"

namespace paddle_moe::sm80 {

// Only 4-bit weights leave room for a second block, in registers and in shared memory.
template <class Format, class Warp>
constexpr int kMostBlocksPerSm =
    std::is_same_v<Warp, Narrow> && Format::kLines == 2 && !Format::kQuantizesInput ? 2 : 1;

template <class Format>
constexpr bool kHoldsZeroPoints = false;
template <class T, class F, int kStepK>
constexpr bool kHoldsZeroPoints<AmpereFormat<T, F, kStepK>> = kMayHaveZeroPoints<F>;

template <class Format, class Warp>
constexpr int kMostRows =
    kMostBlocksPerSm<Format, Warp> == 2 ? most_rows_of_two_blocks(kHoldsZeroPoints<Format>)
                                        : Warp::kMostRows;

// A stage has a step's weights, and then its lines, [kLines,rows].
template <class Format>
constexpr int stage_bytes(int rows) {
  static_assert(Format::kWeightBytes % kLineBytes == 0, "the swizzle counts from a line's start");
  return Format::kWeightBytes + Format::kLines * rows * kLineBytes;
}

struct Pipeline {
  uint32_t first;  // stage, as an address in shared memory
  int stages, stage_bytes;

  __device__ uint32_t stage(int index) const { return first + index * stage_bytes; }
  template <class Format>
  __device__ uint32_t rows(uint32_t stage, int line) const {
    return stage + Format::kWeightBytes +
           line * ((stage_bytes - Format::kWeightBytes) / Format::kLines);
  }
  __device__ uint32_t last() const { return stage(stages - 1); }

  // These two start a tile's first steps, and leave the last stage free. The weights go first,
  // since they depend on nothing.
  template <class WeightCopy>
  __device__ __forceinline__ void fill_weights(WeightCopy& weights) const {
#pragma unroll 1
    for (int i = 0; i < stages - 1; ++i) weights.load(stage(i));
  }

  template <class RowCopy>
  __device__ __forceinline__ void fill_rows(RowCopy& rows) const {
#pragma unroll 1
    for (int i = 0; i < stages - 1; ++i) rows.load(*this, stage(i)), commit_copies();
  }

  template <class Format, class RowCopy>
  __device__ __forceinline__ void await_step(const RowCopy& rows, uint32_t stage) const {
    __builtin_assume(stages <= kMostStages);  // This spares a predicate, and so a register.
    await_copies<kMostStages - 2>(stages - 2);
    if constexpr (Format::kQuantizesInput) rows.dequantize(*this, stage);
    __syncthreads();
  }

  // After this, all stages are free.
  __device__ __forceinline__ static void drain() {
    await_copies<0>();
    __syncthreads();
  }
};

struct NoRowScales {
  __device__ NoRowScales(const RowScales&, int, int, int) {}
  __device__ void load(uint32_t) {}
};

template <class Format, bool = Format::kQuantizesInput>
struct RowScaleCopy : NoRowScales {
  using NoRowScales::NoRowScales;
};

template <class Format>
struct RowScaleCopy<Format, true> : Format::RowScaleCopy {
  using Format::RowScaleCopy::RowScaleCopy;
};

// Copies up to kRows rows of x, with their scales if they are quantised.
template <class Format, int kRows>
class RowCopy {
  static constexpr int kInputBytes = Format::kQuantizesInput ? 1 : kElementBytes;

 public:
  static constexpr bool kIsKMajor = true;

  // row_of(i) is the row of x that the tile's i-th row reads, or negative past the last.
  template <class RowOf>
  __device__ __forceinline__ RowCopy(const GemmParams& p, int first_k, int end_k, RowOf&& row_of)
      : values_(p.x.data, p.shape_k * kInputBytes, first_k * kInputBytes, end_k * kInputBytes,
                row_of),
        scales_(p.x_scales, Format::kQuantizesInput ? row_of(threadIdx.x) : -1, first_k, end_k) {}

  __device__ __forceinline__ void load(const Pipeline& pipeline, uint32_t stage) {
#pragma unroll
    for (int line = 0; line < Format::kStepK * kInputBytes / kLineBytes; ++line)
      values_.load(pipeline.rows<Format>(stage, line));
    scales_.load(stage);
  }

  // A thread takes only the chunks that it has copied itself, so this needs no barrier before it.
  __device__ __forceinline__ void dequantize(const Pipeline& pipeline, uint32_t stage) const {
    const uint32_t first = pipeline.rows<Format>(stage, 0),
                   second = pipeline.rows<Format>(stage, 1);
    values_.for_each_chunk(first, [&](uint32_t chunk, int /*row*/) {
      Format::dequantize_chunk(chunk, chunk + (second - first));
    });
  }

 private:
  KMajorCopy<kRows> values_;
  RowScaleCopy<Format> scales_;
};

template <class WeightCopy, class RowCopy>
struct Copies {
  static constexpr bool kRowsAreKMajor = RowCopy::kIsKMajor;

  WeightCopy weights;
  RowCopy rows;
  int steps;
};

// Reads a phase of a warp's groups of rows, two words for each.
template <bool kKMajor, class Warp, int kGroups>
__device__ __forceinline__ void read_rows(uint32_t lines, int phase,
                                          uint32_t (&rows)[2 * kGroups]) {
  const uint32_t first = lines + (kKMajor ? lane_offset<false>(Warp::first_row(), 0)
                                          : lane_offset<true>(0, Warp::first_row() / 8));
#pragma unroll
  for (int group = 0; group < kGroups; group += 2) {
    const int row = Warp::row_offset(group);
    const uint32_t address = kKMajor ? along_line(first, 2 * phase) + row * kLineBytes
                                     : along_line(first, row % kLine / 8) +
                                           row / kLine * kBoxBytes + 16 * phase * kLineBytes;
    if constexpr (kGroups == 1) {
      load_two_matrices(address, rows);
    } else {
      load_matrices<!kKMajor>(address, rows + 2 * group);
    }
  }
}

// Adds all steps of a filled pipeline to `acc`. A phase's operands are read while the phase before
// is multiplied, even across steps, so that the barrier does not stop the tensor cores. That takes
// a second set of registers, and an Mma that lacks them multiplies first.
//
// When the last step's copies start, thread 0 takes the block's next number from `counter`, if
// there is one. It returns that number. An earlier claim would balance the blocks less well.
template <class Format, class Warp, int kGroups, class Copies>
__device__ __forceinline__ int multiply(const Pipeline& pipeline, Copies& copies, int32_t* counter,
                                        typename Warp::Accumulators& acc) {
  typename Format::template Mma<Warp, kGroups> mma;
  constexpr int kPhases = mma.kPhases;
  uint32_t rows[2][2 * kGroups], current = pipeline.first, previous = pipeline.last();
  const auto read = [&](int phase) {
    mma.read(current, phase);
    read_rows<Copies::kRowsAreKMajor, Warp, kGroups>(
        pipeline.rows<Format>(current, phase / kLinePhases), phase % kLinePhases, rows[phase % 2]);
  };
  pipeline.await_step<Format>(copies.rows, current);
  read(0);
  const bool claims = threadIdx.x == 0 && counter;
  int number = claims && copies.steps < pipeline.stages ? take_number(counter) : 0;
  __builtin_assume(copies.steps > 0);
#pragma unroll 1
  for (int left = copies.steps; left > 0; --left) {
    if (claims && left == pipeline.stages) number = take_number(counter);
#pragma unroll
    for (int phase = 0; phase < kPhases; ++phase) {
      if (!mma.kReadsAhead) mma.multiply(phase, rows[phase % 2], acc);
      if (phase == kPhases - 1) {
        previous = current;
        current = current == pipeline.last() ? pipeline.first : current + pipeline.stage_bytes;
        pipeline.await_step<Format>(copies.rows, current);
      }
      read((phase + 1) % kPhases);  // What it reads past the last step is not used.
      if (phase == 0) copies.weights.load(previous);
      if (phase == 1) copies.rows.load(pipeline, previous), commit_copies();
      if (mma.kReadsAhead) mma.multiply(phase, rows[phase % 2], acc);
    }
  }
  mma.finish(previous, acc);
  return number;
}

}  // namespace paddle_moe::sm80
