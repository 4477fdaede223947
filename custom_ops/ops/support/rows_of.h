// How a product gets the rows of x, or of dy: by their tokens, or from a sorted copy.
#pragma once

#include "ops/support/expert_plan.h"
#include "ops/support/rows.h"

namespace paddle_moe {

// A matrix [any,width], whose row for a plan's row r is row_tokens[r], or r.
struct RowsOf {
  Tensor matrix;
  const int32_t* row_tokens = nullptr;

  int width() const { return last_size(matrix); }
};

// On Hopper, gathering takes a tenth of the tensor cores' time, and a copy about 100 / I of it.
constexpr int kLeastInnerToSort = 4096;

// For products with experts of width `inner`. The launch before must be ours, and not write x.
inline RowsOf rows_for_products(const Device& device, const Tensor& x, const Rows& rows,
                                int inner) {
  if (inner < kLeastInnerToSort || !rows.tokens || rows.map.choices > kMaxChoices ||
      !device.allows_hopper())
    return {x, rows.tokens};
  return {spread_rows(device, x, {floats(x), rows.map}, {rows.segments.rows, last_size(x)})};
}

}  // namespace paddle_moe
