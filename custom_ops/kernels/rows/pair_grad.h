// The gradient of the combine's weights. The backward GEMM leaves each row's dot product of the
// activation with its gradient in several parts. This sums them, and adds dy[token] ·
// b_out[expert]. A pair with no row gets 0.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/target.h"

namespace paddle_moe {

struct PairGradParams {
  const float* dots;  // [parts,rows]
  int parts;
  int rows;
  const int32_t* positions;  // [T,K]; if absent, a pair's index is its row
  int pairs;
  MutableFloats out;  // [T,K]

  Floats b_out;  // [E,width], optional; the members below are read only with it
  Floats dy;     // [T,width]
  Integers expert_ids;
  int top_k = 0;
  int width = 0;

  MOE_HOST_DEVICE int row(int64_t pair) const { return positions ? positions[pair] : pair; }
};

Status run(const PairGradParams& params, const Cpu& cpu);
Status run(const PairGradParams& params, const Gpu& gpu);

}  // namespace paddle_moe
