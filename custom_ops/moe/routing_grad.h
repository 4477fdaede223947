// The backward of the steps "select" and "score".
#pragma once

#include "kernels/routing/route_grad.h"
#include "moe/gemm_grad.h"

namespace paddle_moe {

// The logits' gradient in `dtype`, from float32 dweights and an optional float32 addend.
inline Tensor logits_gradient(const Device& device, const Tensor& logits, const Tensor& expert_ids,
                              const Tensor& dweights, RouteOptions options, DataType dtype,
                              const Tensor& addend = {}) {
  Tensor dlogits = device.empty(logits.shape(), dtype);
  if (logits.numel() == 0) return dlogits;
  const auto [tokens, experts] = check_matrix("logits", logits);
  options.top_k = expert_ids.shape().back();
  device.launch(RouteGradParams{floats(logits), int32s(expert_ids), dweights.data<float>(),
                                addend.defined() ? addend.data<float>() : nullptr,
                                writable(dlogits), tokens, experts, options});
  return dlogits;
}

// The same, where dweights comes from outside and must be checked.
inline Tensor selection_gradient(const Device& device, const Tensor& logits,
                                 const Tensor& expert_ids, const Tensor& dweights,
                                 const RouteOptions& options) {
  check_gradient(device, dweights, expert_ids.shape(), DataType::FLOAT32);
  return logits_gradient(device, logits, expert_ids, dweights, options, logits.dtype());
}

// Those that were not wanted are undefined.
struct ScoringGradients {
  Tensor x, weight, bias;
};

// dlogits has the weight's dtype.
inline ScoringGradients scoring_gradients(const Device& device, const Scoring& scoring,
                                          const Tensor& x, const Tensor& dlogits, bool wants_x,
                                          Request wants_weight, bool wants_bias) {
  const Segments segments = every_token(x);
  ScoringGradients grads;
  if (wants_x) {
    grads.x = device.empty_like(x);
    input_gradient(device, grads.x, dlogits, scoring.weight, true, segments, nullptr);
  }
  if (wants_weight) {
    const Destination dw = destination(device, scoring.weight, wants_weight);
    grads.weight = weight_gradient(device, dw, dlogits, {x}, segments, true);
  }
  if (wants_bias) grads.bias = bias_gradient(device, scoring.bias, {dlogits}, segments);
  return grads;
}

}  // namespace paddle_moe
