// A weight's gradient on sm80. K is an expert's rows here.
//
// The operand that gives the result its columns takes the weights' place, and the other gives it
// its rows. Either may be gathered, and both are read as they lie in memory.
#include "kernels/formats/unquantized/sm80.cuh"
#include "kernels/gemm/backends.h"
#include "kernels/gemm/sm80/kernel.cuh"

namespace paddle_moe::sm80 {
namespace {

struct Operand {
  const void* data;
  int width;
  const int32_t* row_tokens;  // optional
};

// Copies an operand's columns from `first` to `end`, for the rows of one expert.
template <int kBoxCount>
class OperandCopy {
  using Copy = MnMajorCopy<kBoxCount>;

 public:
  __device__ __forceinline__ OperandCopy(const Operand& operand, int first, int end, Segment rows)
      : row_tokens_(operand.row_tokens),
        row_bytes_(operand.width * kElementBytes),
        next_row_(rows.start + Copy::k(threadIdx.x % Copy::kPasses)),
        end_row_(rows.start + rows.count) {
    const int column = first + Copy::box() * kLine + Copy::column();
    columns_ = static_cast<const char*>(operand.data) + column * kElementBytes;
    has_columns_ = column < end;
    look_ahead();
  }

  __device__ __forceinline__ void load(uint32_t boxes) {
    Copy::load(boxes, columns_, row_bytes_, [&](int pass) {
      const int source = __shfl_sync(kWholeWarp, source_, pass, Copy::kRowThreads);
      return SourceRow{source, source >= 0 && has_columns_};
    });
    look_ahead();
  }

 private:
  // The threads of a row share the work of finding the next step's rows, one pass each.
  __device__ __forceinline__ void look_ahead() {
    source_ = next_row_ < end_row_ ? next_row_ : -1;
    if (row_tokens_ && next_row_ < end_row_) source_ = row_tokens_[next_row_];
    next_row_ += kLine;
  }

  const int32_t* row_tokens_;
  const char* columns_;
  int row_bytes_, next_row_, end_row_, source_;
  bool has_columns_;
};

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
      const Tile& tile, int number) const {
    const Segment k_range = segment(number);
    return {{columns, tile.n_tile * kBoxes * kLine, columns.width, k_range},
            {rows, tile.first_row, tile.first_row + tile.rows, k_range},
            max(ceil_div(k_range.count, kLine), 1)};
  }

  __device__ __forceinline__ void finish(const Tile& tile, const Wide::Accumulators& acc,
                                         Scratch& transposer) const {
    const int n = tile.n_tile * kBoxes * kLine;
    const int64_t first_row = int64_t{tile.expert} * rows.width + tile.first_row;
    T* out = static_cast<T*>(grad.out.data) + first_row * columns.width + n;
    transposer.store_plain(acc, out, columns.width, tile.rows, columns.width - n);
  }

 private:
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
