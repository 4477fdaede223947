// The weighted sum: out[t] = Σ weights[t,k] · rows[row of (t,k)] + σ(extra_logits[t]) · extra[t],
// in float32 and in the order of k. A token with an index past the rows becomes NaN.
#pragma once

#include "kernels/common/target.h"
#include "kernels/rows/row_map.h"

namespace paddle_moe {

struct CombineParams {
  Floats rows;  // [any,width]; of out's dtype, unless one of the two is float32
  RowMap map;
  Floats weights;                       // [T,K]; if absent, 1
  bool normalize = false;               // divide by the kept pairs' weights, if they sum above 0
  const void* extra = nullptr;          // [T,width] like rows: a shared expert's output, or x
  const float* extra_logits = nullptr;  // [T]; if absent, `extra` is added as it is
  MutableFloats out;                    // [T,width]
  int width = 0;
  bool starts_early = false;  // see launch.cuh

  // The rows are scratch, in whole cache lines, and only one pair has each. They are undefined
  // afterwards.
  bool discards_rows = false;

  int row_gap = 0;  // the elements between the end of one of `rows` and the start of the next

  MOE_HOST_DEVICE int row_stride() const { return width + row_gap; }
};

Status run(const CombineParams& params, const Cpu& cpu);
Status run(const CombineParams& params, const Gpu& gpu);

}  // namespace paddle_moe
