// The backward of experts.h. It plans again rather than keep the plan, which is quick and gives the
// same rows.
#pragma once

#include <utility>

#include "kernels/rows/pair_grad.h"
#include "ops/support/experts.h"
#include "ops/support/feed_forward_grad.h"
#include "ops/support/routing_grad.h"

namespace paddle_moe {

// Sums the parts that FeedForwardBackward gives into a tensor like `weights`.
inline Tensor weights_gradient(const Device& device, const Tensor& weights, const Tensor& parts,
                               PairGradParams params = {}) {
  Tensor dweights = device.empty(weights.shape(), weights.dtype());
  params.dots = static_cast<const float*>(address(parts));
  params.parts = parts.shape()[0];
  params.rows = parts.shape()[1];
  params.pairs = weights.numel();
  params.out = writable(dweights);
  if (params.pairs > 0) device.launch(params);
  return dweights;
}

// The backward of run_experts(), in two steps so that the weights' gradient may feed x's.
class RoutedBackward {
 public:
  RoutedBackward(const Device& device, const Tensor& x, const Tensor& dy, const Choices& choices,
                 const FeedForward& experts, const Tensor& kept, const RowLimits& limits,
                 const Wanted& wants)
      : device_(device),
        x_(x),
        plan_(device, choices, experts.stack(), limits, true),
        products_(device, experts, x, dy, kept, plan_.rows, wants, &grads),
        wants_w_in_(wants.w_in) {
    dx_rows_ = std::exchange(grads.x, Tensor());
    if (!wants.weights) return;
    PairGradParams pairs{};
    pairs.positions = static_cast<const int32_t*>(plan_.rows.map.positions.data);
    pairs.b_out = floats(experts.b_out);
    pairs.dy = floats(dy);
    pairs.expert_ids = integers(choices.expert_ids);
    pairs.top_k = plan_.rows.map.choices;
    pairs.width = x.shape().back();
    grads.weights = weights_gradient(device, choices.weights, grads.weights, pairs);
  }

  // Sets the gradients of w_in and x, if they are wanted. `others` is what x's other uses add, or
  // undefined.
  void finish(const Tensor& others = {}) {
    // The combine overlaps w_in's gradient, so its output is allocated first: see launch.cuh.
    if (dx_rows_.defined()) grads.x = device_.empty_like(x_);
    if (wants_w_in_) grads.w_in = products_.w_in_gradient();
    if (!dx_rows_.defined()) return;
    CombineParams sum{floats(dx_rows_), plan_.rows.map};
    sum.starts_early = wants_w_in_;
    combine_into(device_, grads.x, sum, {others});
  }

  ExpertGradients grads;

 private:
  const Device& device_;
  const Tensor& x_;
  ExpertPlan plan_;
  FeedForwardBackward products_;
  bool wants_w_in_;
  Tensor dx_rows_;
};

// The inputs w_in, w_out, b_in and b_out of a trainable op, which lie in that order from `first`.
// The op's first option is the activation.
class TrainableExperts {
 public:
  TrainableExperts(const Training& training, int first, const Tensor& w_in, const Tensor& w_out,
                   const Tensor& b_in, const Tensor& b_out)
      : training_(training),
        first_(first),
        inputs_{w_in, w_out, b_in, b_out},
        biases_{training.given(first + 2, b_in), training.given(first + 3, b_out)} {}

  FeedForward matrices(const FloatOptions& reals) const {
    return {inputs_[0], inputs_[1], biases_[0], biases_[1],
            activation_option(training_.own, 0, reals, 1)};
  }

  Wanted wanted(bool x, bool weights) const {
    const auto wants = [&](int i) { return training_.wants(first_ + i); };
    return {x, weights, wants(0), wants(1), wants(2), wants(3)};
  }

  // The gradient op's outputs. `routing` is a gradient and its input.
  std::vector<Tensor> results(const Device& device, const ExpertGradients& d, const Tensor& x,
                              const std::pair<Tensor, Tensor>& routing) const {
    return or_stand_ins(device, {{d.x, x},
                                 routing,
                                 {d.w_in, inputs_[0]},
                                 {d.w_out, inputs_[1]},
                                 {d.b_in, inputs_[2]},
                                 {d.b_out, inputs_[3]}});
  }

 private:
  const Training& training_;
  int first_;
  Tensor inputs_[4];
  OptionalTensor biases_[2];
};

// The backward of SharedExpert::run(). `weights` stands for the gate, which is a router of one
// expert.
inline ExpertGradients shared_gradients(const Device& device, const SharedExpert& expert,
                                        const Tensor& x, const Tensor& dy, const Tensor& kept,
                                        const Wanted& wants) {
  const OptionalTensor none;
  const FeedForward matrices = expert.matrices();
  Rows rows{every_token(x)};
  const auto row_gradients = [&](const Wanted& wanted) {
    ExpertGradients grads;
    const FeedForwardBackward products(device, matrices, x, dy, kept, rows, wanted, &grads);
    if (wanted.w_in) grads.w_in = products.w_in_gradient();
    return grads;
  };
  if (!expert.gate) return row_gradients(wants);
  const Scoring scoring{*expert.gate, none};
  const Tensor logits = scoring.run(device, x, DataType::FLOAT32);
  const Choices gate = Selection{kPlainSigmoid, none, none}.run(device, logits);
  rows.weights = static_cast<const float*>(address(gate.weights));
  Wanted through_gate = wants;
  through_gate.weights = wants.weights || wants.x;
  ExpertGradients grads = row_gradients(through_gate);
  if (!through_gate.weights) return grads;
  const Tensor dlogits = logits_gradient(device, logits, gate.expert_ids,
                                         weights_gradient(device, gate.weights, grads.weights),
                                         kPlainSigmoid, expert.gate->dtype());
  const ScoringGradients of_gate =
      scoring_gradients(device, scoring, x, dlogits, wants.x, wants.weights, false);
  grads.weights = of_gate.weight;
  if (wants.x) grads.x = sum_as(device, x.shape(), x.dtype(), grads.x, of_gate.x);
  return grads;
}

// The output that holds a pre-activation. Its rows depend on the routing's size and on the options.
inline Shape kept_shape(const Shape& w_in) { return {-1, axis(w_in, w_in.size() - 1)}; }

inline Tensor or_one_row(const Tensor& z, const Tensor& x, const Tensor& w_in) {
  if (z.defined() && z.numel() > 0) return z;
  return paddle::empty({1, w_in.shape().back()}, x.dtype(), x.place());
}

}  // namespace paddle_moe
