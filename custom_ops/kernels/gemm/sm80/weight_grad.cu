// A weight's gradient on sm80. K is an expert's rows here.
//
// The operand that gives the result its columns takes the weights' place, and the other gives it
// its rows. Either may be gathered, and both are read as they lie in memory.
#include "kernels/common/l2.cuh"
#include "kernels/formats/unquantized/sm80.cuh"
#include "kernels/gemm/backends.h"
#include "kernels/gemm/operand_copy.cuh"
#include "kernels/gemm/sm80/kernel.cuh"

namespace paddle_moe::sm80 {
namespace {

template <class Format>
struct RowOperandCopy : OperandCopy<Wide::kMostRows / kLine> {
  using OperandCopy::OperandCopy;
  static constexpr bool kIsKMajor = false;

  __device__ __forceinline__ void load(const Pipeline& pipeline, uint32_t stage) {
    OperandCopy::load(pipeline.rows<Format>(stage, 0));
  }
};

template <class T>
struct WeightGradProblem {
  using Format = AmpereFormat<T, Unquantized>;
  using Warp = Wide;
  using Scratch = Transposer<Wide>;
  static constexpr int kRowStep = kLine;
  static constexpr bool kHasAdapter = false;

  WeightGradParams grad;
  Operand rows, columns;
  Tiling tiling;
  int expert_tiles;

  explicit WeightGradProblem(const WeightGradParams& p)
      : grad(p),
        rows{p.gathered.data, p.gathered_width, p.row_tokens},
        columns{p.sorted.data, p.sorted_width} {
    if (p.sorted_first) std::swap(rows, columns);
    tiling = {Wide::kMostRows, kRowStep, ceil_div(columns.width, kBoxes * kLine)};
    expert_tiles = tiling.tiles(rows.width);
  }

  __device__ int32_t* tile_counter() const { return grad.tile_counter; }

  // Every expert has the same tiles, so this needs no scheduler.
  __device__ __forceinline__ Tile find(Scheduler&, int number) const {
    return tiling.tile(segment(number).expert, 0, rows.width, number % expert_tiles);
  }

  // An empty expert multiplies zeros once.
  __device__ __forceinline__ Copies<OperandCopy<kBoxes>, RowOperandCopy<Format>> copies(
      const Tile& tile, int number, bool /*of_adapter*/) const {
    const Segment k_range = segment(number);
    return {{columns, tile.n_tile * kBoxes * kLine, columns.width, k_range},
            {rows, tile.first_row, tile.first_row + tile.rows, k_range},
            max(ceil_div(k_range.count, kLine), 1)};
  }

  __device__ __forceinline__ void finish(const Tile& tile, const Wide::Accumulators& acc,
                                         Scratch& transposer) const {
    const int n = tile.n_tile * kBoxes * kLine;
    const int64_t first_row = int64_t{tile.expert} * rows.width + tile.first_row;
    if (grad.out.dtype == DType::kFloat32) {
      float* out = static_cast<float*>(grad.out.data) + first_row * columns.width + n;
      return finish_floats(acc, transposer, out, tile.rows, columns.width - n);
    }
    T* out = static_cast<T*>(grad.out.data) + first_row * columns.width + n;
    transposer.store_plain(acc, out, columns.width, tile.rows, columns.width - n);
  }

 private:
  // `out` is the tile's first element, and `width` counts from there.
  __device__ __forceinline__ void finish_floats(const Wide::Accumulators& acc, Scratch& transposer,
                                                float* out, int tile_rows, int width) const {
    constexpr int kLineFloats = kLineBytes / sizeof(float),
                  kRowLines = kBoxes * kLine / kLineFloats;
    const int64_t stride = columns.width;
    for (int i = threadIdx.x; grad.adds && i < tile_rows * kRowLines; i += kThreads) {
      if (const int n = i % kRowLines * kLineFloats; n < width)
        prefetch_line(out + i / kRowLines * stride + n);
    }
    transposer.for_each_band(acc, tile_rows, [&](int band, Results& results) {
#pragma unroll
      for (int box = 0; box < kConsumerBoxes; ++box) {
        const int n = (Wide::first_box() + box) * kLine + Scratch::column();
        if (Scratch::row(band) >= tile_rows || n >= width) continue;
        auto& target = *reinterpret_cast<Pack<float, 8>*>(out + Scratch::row(band) * stride + n);
        Pack<float, 8> sums = {};
        if (grad.adds) sums = target;
        for (int i = 0; i < 8; ++i) sums.values[i] += results[box][i];
        target = sums;
      }
    });
  }

  __device__ Segment segment(int number) const {
    const int index = number / expert_tiles;
    return index < grad.segments.experts ? grad.segment(index) : Segment{-1};
  }
};

}  // namespace

Status run_weight_grad(const WeightGradParams& params, const Gpu& gpu) {
  return with_half_type(params.sorted.dtype, [&](auto type) {
    const WeightGradProblem<decltype(type)> problem(params);
    const long long tiles = int64_t{problem.expert_tiles} * params.segments.experts;
    return launch_gemm("sm80 weight gradient", problem, tiles, gpu);
  });
}

}  // namespace paddle_moe::sm80
