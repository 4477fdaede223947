// The backward of layer.h. It sums all the parts of x's gradient itself.
#pragma once

#include "moe/experts_grad.h"
#include "moe/layer.h"

namespace paddle_moe {

// What the forward has saved. A pre-activation that is undefined is computed again.
struct SavedByLayer {
  const Tensor& logits;
  Choices choices;
  Saved routed;
  const Tensor& shared_pre_activation;
};

// `routed.x` and `shared.x` are both for x. The layer itself decides on `routed.weights`.
struct WantedOfLayer {
  Wanted routed, shared;
  Request router_weight;
  bool router_bias;
};

// Those that were not wanted are undefined. `routed.x` is all of x's gradient.
struct LayerGradients {
  ExpertGradients routed, shared;
  ScoringGradients router;
};

// In eager mode, an output that the loss did not use has a gradient that holds no memory.
inline LayerGradients layer_gradients(const Device& device, const Layer& layer, const Tensor& x,
                                      const SavedByLayer& saved, const Tensor& given_dy,
                                      const Tensor& given_dlogits, WantedOfLayer wants) {
  const Tensor dy = given_dy.initialized() ? given_dy : sum_as(device, x.shape(), x.dtype(), {});
  check_gradient(device, dy, x.shape(), x.dtype());
  const Tensor& addend = given_dlogits.initialized() ? given_dlogits : kAbsent;
  if (addend.defined()) check_gradient(device, addend, saved.logits.shape(), saved.logits.dtype());
  const bool wants_x = wants.routed.x;
  wants.routed.weights = wants_x || wants.router_weight || wants.router_bias;

  LayerGradients d;
  if (layer.has_shared())
    d.shared =
        shared_gradients(device, layer.shared, x, dy, saved.shared_pre_activation, wants.shared);
  RoutedBackward routed(device, x, dy, saved.choices, layer.experts, saved.routed, layer.limits,
                        wants.routed);
  if (wants.routed.weights) {
    const Tensor dlogits =
        logits_gradient(device, saved.logits, saved.choices.expert_ids, routed.grads.weights,
                        layer.routing, layer.scoring.weight.dtype(), addend);
    d.router = scoring_gradients(device, layer.scoring, x, dlogits, wants_x, wants.router_weight,
                                 wants.router_bias);
  }
  routed.finish(d.shared.x.defined() ? sum_as(device, x.shape(), x.dtype(), d.router.x, d.shared.x)
                                     : d.router.x);
  d.routed = std::move(routed.grads);
  return d;
}

}  // namespace paddle_moe
