// How an operand of a weight's gradient reaches shared memory by cp.async: as it lies, with a line
// for each of a step's 64 rows.
#pragma once

#include "kernels/arch/sm80/copies.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/gemm/backward.h"

namespace paddle_moe::sm80 {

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

}  // namespace paddle_moe::sm80
