// Score: logits = x · wᵀ + bias.
//
// The output is small and K is long, so whole tiles would leave most of a GPU idle. All GPU back
// ends therefore use split-K. Hopper has kernels of its own, in sm90/. Other back ends use the
// grouped GEMM: see gemm/router.cc.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/target.h"

namespace paddle_moe {

struct ScoreParams {
  Floats x;              // [T,H]
  Floats w;              // [E,H]; x's dtype or float32
  Floats bias;           // [E], optional
  MutableFloats logits;  // [T,E]
  void* scratch;         // scratch_bytes()
  int tokens;
  int hidden;
  int experts;
};

// A batch-invariant call has these splits of K for any number of tokens. More would suit a few
// tokens, and fewer would suit many.
inline int invariant_splits(const ScoreParams& p) {
  return p.hidden >= 2048 ? 4 : (p.hidden >= 1024 ? 2 : 1);
}

inline size_t scratch_bytes(const ScoreParams&, const Cpu&) { return 0; }
size_t scratch_bytes(const ScoreParams& params, const Gpu& gpu);

Status run(const ScoreParams& params, const Cpu& cpu);
Status run(const ScoreParams& params, const Gpu& gpu);

}  // namespace paddle_moe
