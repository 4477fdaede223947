// The plan of rows that are already sorted by expert, from their counts alone.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/target.h"

namespace paddle_moe {

// Also zeroes the rows of `out` that no expert owns. If a count is negative or they sum past the
// rows, the CPU reports it; the GPU cannot, so it gives no expert a row and fills `out` with NaN.
struct SegmentParams {
  Integers given_counts;  // [E]
  int32_t* starts;        // [E]
  int32_t* counts;        // [E]
  int32_t* tile_counter;  // zeroed
  MutableFloats out;      // [rows,width]
  int rows;
  int width;
  int experts;
};

// A count that stays invalid if it was, and that 64 bits can sum without overflow.
MOE_HOST_DEVICE int64_t bounded_count(int64_t count, int rows) {
  return count < 0 || count > rows ? int64_t{rows} + 1 : count;
}

// Why these counts, which are in host memory, are invalid.
Status check_counts(Integers counts, int experts, int rows);

Status run(const SegmentParams& params, const Cpu& cpu);
Status run(const SegmentParams& params, const Gpu& gpu);

}  // namespace paddle_moe
