// Everything after the router's GEMM, for few tokens, in two launches.
#pragma once

#include "kernels/common/activation.h"
#include "kernels/formats/quantized_rows.h"
#include "kernels/routing/route.h"

namespace paddle_moe {

// Stacked feed-forward experts, as GemmParams describes their two matrices.
struct DecodeExperts {
  int experts = 0;
  int intermediate = 0;
  Activation activation;
  Weights w_in, w_out;
  Floats b_in, b_out;
};

struct DecodeParams {
  Floats x;           // [T,H]
  void* y = nullptr;  // like x
  int tokens = 0;
  int hidden = 0;
  int top_k = 0;

  Integers expert_ids;  // [T,K]
  Floats weights;       // [T,K]; if absent, 1
  RouteParams route{};  // if it has logits, in float32, it first writes those two
  DecodeExperts routed;
  DecodeExperts shared;  // one expert, or none
  Floats shared_gate;    // [H], optional; x's dtype or float32
  void* scratch = nullptr;

  // If given, the routed experts read these in place of x. The second is for a format that
  // quantises its input.
  const void* routed_x = nullptr;
  QuantizedRows routed_quantized_x;
};

// Whether the card, the build, the sizes and the formats suit the decode path. The other two are
// only for a call that does.
bool suits(const DecodeParams& params, const Target& target);
size_t scratch_bytes(const DecodeParams& params, const Target& target);
Status run(const DecodeParams& params, const Target& target);

}  // namespace paddle_moe
