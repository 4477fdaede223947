// Combine: out[t] = Σ weights[t,k] · rows[token_rows[t,k]] + σ(extra_logits[t]) · extra[t],
// summed in float32 in the order of k.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/target.h"

namespace paddle_moe {

struct CombineParams {
  const void* rows;           // [any,width], of out's dtype
  const int32_t* token_rows;  // [T,K], negative for no row; if absent, pair i has row i
  Floats weights;             // [T,K]; if absent, 1
  const void* extra;          // [T,width], optional: a shared expert's output
  const float* extra_logits;  // [T]; if absent, `extra` is added as it is
  MutableFloats out;          // [T,width]
  int tokens;
  int choices;  // K, which may be 0
  int width;
};

Status run(const CombineParams& params, const Cpu& cpu);
Status run(const CombineParams& params, const Gpu& gpu);

}  // namespace paddle_moe
