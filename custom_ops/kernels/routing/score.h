// Score: logits = x · wᵀ + bias.
//
// The result is small and the depth long, so few tiles would leave most of a GPU idle. The depth is
// therefore split: on Hopper over a cluster, and elsewhere by the grouped GEMM, whose partial
// results the combine sums.
#pragma once

#include "kernels/gemm/gemm.h"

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

  GemmParams as_gemm() const {
    const Segments all_tokens{nullptr, nullptr, 1, tokens};
    return {x,      nullptr, unquantized(w, true), bias, {}, logits, all_tokens, nullptr,
            hidden, experts};
  }
};

inline size_t scratch_bytes(const ScoreParams&, const Cpu&) { return 0; }
size_t scratch_bytes(const ScoreParams& params, const Gpu& gpu);

inline Status run(const ScoreParams& params, const Cpu& cpu) { return run(params.as_gemm(), cpu); }
Status run(const ScoreParams& params, const Gpu& gpu);

}  // namespace paddle_moe
