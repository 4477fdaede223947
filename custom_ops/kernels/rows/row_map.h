// Which row belongs to a pair (token, choice). Every op family's index convention is a case of
// this.
#pragma once

#include "kernels/common/dtype.h"

namespace paddle_moe {

constexpr int kNoRow = -1;   // the pair was dropped
constexpr int kBadRow = -2;  // its index points past the rows

// Up to this many choices, a kernel reads about as much as it writes, and needs other tuning.
constexpr int kFewChoices = 2;

struct RowMap {
  Integers positions;  // one a pair, negative if dropped; if absent, a pair's index is its position
  int tokens = 0;
  int choices = 0;            // K, which may be 0
  int rows = INT32_MAX;       // that positions may point to
  bool choice_major = false;  // positions are [K,T] rather than [T,K]

  // In the masked layout, a position counts within its expert's `rows` rows.
  Integers expert_ids;  // [T,K]
  int experts = 0;

  MOE_HOST_DEVICE int64_t index(int64_t token, int choice) const {
    return choice_major ? int64_t{choice} * tokens + token : token * choices + choice;
  }

  MOE_HOST_DEVICE int row(int64_t token, int choice) const {
    const int64_t at = index(token, choice);
    const int64_t position = positions.data ? positions[at] : at;
    const int64_t expert = expert_ids.data ? expert_ids[at] : 0;
    if (position < 0 || (expert_ids.data && (expert < 0 || expert >= experts))) return kNoRow;
    return position < rows ? expert * rows + position : kBadRow;
  }
};

}  // namespace paddle_moe
