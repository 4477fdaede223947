// Plans made from counts that the caller gives.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/target.h"

namespace paddle_moe {

// The plan of rows that are already grouped by expert: adjacent, or in the masked layout, where
// each expert has `capacity` rows of its own. Adjacent rows of `out` that no expert owns are
// zeroed.
//
// If a count is negative or too large, the CPU reports it. The GPU cannot, so it gives no expert a
// row and fills `out` with NaN.
struct SegmentParams {
  Integers given_counts;  // [E]
  int experts = 0;
  int rows = 0;
  int capacity = -1;                // negative if rows are adjacent
  int32_t* starts = nullptr;        // [E]
  int32_t* counts = nullptr;        // [E]
  int32_t* tile_counter = nullptr;  // zeroed
  MutableFloats out;                // [rows,width]
  int width = 0;
  bool zero_masked = false;  // zero the spare rows of the masked layout too

  MOE_HOST_DEVICE bool masked() const { return capacity >= 0; }

  // An invalid count becomes rows + 1. The sum is then too large, but cannot overflow 64 bits.
  MOE_HOST_DEVICE int64_t bounded_count(int expert) const {
    const int64_t count = given_counts[expert];
    return count < 0 || count > (masked() ? capacity : rows) ? int64_t{rows} + 1 : count;
  }
};

// Why the counts, which must be in host memory, are invalid.
Status check_counts(const SegmentParams& params);

// Finds each pair's row (moe_scatter calls it a slot) from its position within its expert.
struct SlotParams {
  Integers counts;      // [E]; a negative one counts as 0
  Integers expert_ids;  // [T,K]
  Integers offsets;     // [T,K]
  int64_t* ends;        // [E] the running sum of the counts
  int32_t* slots;       // [T,K]; −1 with no expert, or an offset outside its expert or the rows
  int pairs;
  int experts;
  Bytes read_next;  // A GPU prefetches this for the next kernel.

  MOE_HOST_DEVICE int64_t count(int expert) const {
    return counts[expert] < 0 ? 0 : lesser<int64_t>(counts[expert], INT32_MAX);
  }

  MOE_HOST_DEVICE int slot(int64_t expert, int64_t offset, const int64_t* known_ends) const {
    if (expert < 0 || expert >= experts || offset < 0) return -1;
    const int64_t start = expert == 0 ? 0 : known_ends[expert - 1];
    return offset < lesser<int64_t>(known_ends[expert], pairs) - start ? start + offset : -1;
  }
};

Status run(const SegmentParams& params, const Cpu& cpu);
Status run(const SegmentParams& params, const Gpu& gpu);
Status run(const SlotParams& params, const Cpu& cpu);
Status run(const SlotParams& params, const Gpu& gpu);

}  // namespace paddle_moe
