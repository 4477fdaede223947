// Everything after the router's product, for few tokens, in two launches. Only Hopper has it.
#pragma once

#include "kernels/formats/formats.h"
#include "kernels/routing/route.h"

namespace paddle_moe {

// Stacked feed-forward experts, as GemmParams describes their two matrices.
struct DecodeExperts {
  int experts = 0;
  int intermediate = 0;
  Activation activation = Activation::kNone;
  Floats w_in, w_out, b_in, b_out;
  const float* in_scales = nullptr;
  const float* out_scales = nullptr;
};

struct DecodeParams {
  Floats x;           // [T,H]
  void* y = nullptr;  // like x
  int tokens = 0;
  int hidden = 0;
  int top_k = 0;
  Format format = Format::kUnquantized;
  Integers expert_ids;  // [T,K]
  Floats weights;       // [T,K]
  RouteParams route{};  // if it has logits, in float32, it first writes those two
  DecodeExperts routed;
  DecodeExperts shared;  // one expert, or none
  Floats shared_gate;    // [H], optional; x's dtype or float32
  void* scratch = nullptr;
};

// Whether the card, the build and the sizes suit the decode path.
bool suits(const DecodeParams& params, const Gpu& gpu);
size_t scratch_bytes(const DecodeParams& params, const Gpu& gpu);
Status run(const DecodeParams& params, const Gpu& gpu);

}  // namespace paddle_moe
