// The backward of experts.h. It plans again instead of saving the plan, which is quick and gives
// the same rows.
#pragma once

#include <utility>

#include "kernels/rows/pair_grad.h"
#include "moe/experts.h"
#include "moe/feed_forward_grad.h"
#include "moe/routing_grad.h"

namespace paddle_moe {

// Sums the parts that GemmsBackward gives into a tensor like `weights`.
inline Tensor weights_gradient(const Device& device, const Tensor& weights, const Tensor& parts,
                               PairGradParams params = {}) {
  Tensor dweights = device.empty(weights.shape(), weights.dtype());
  params.dots = float32s(parts);
  params.parts = parts.shape()[0];
  params.rows = parts.shape()[1];
  params.pairs = weights.numel();
  params.out = writable(dweights);
  if (params.pairs > 0) device.launch(params);
  return dweights;
}

// The backward of run_routed(). It has two steps, because the router needs the routing weights'
// gradient from the first, and adds to x's gradient in the second.
class RoutedBackward {
 public:
  RoutedBackward(const Device& device, const Tensor& x, const Tensor& dy, const Choices& choices,
                 const Experts& experts, const Saved& saved, const RowLimits& limits,
                 const Wanted& wants)
      : device_(device),
        x_(x),
        plan_(device, choices, experts.count(), limits,
              experts.weight_on_input ? Weighing::kInputs : Weighing::kRows),
        gemms_(device, experts, x, dy, saved, plan_.rows, of_gemms(experts, wants), &grads),
        wants_w_in_(wants.w_in) {
    const Tensor dx_rows = std::exchange(grads.x, Tensor());
    if (wants.x) dx_rows_ = dx_rows;
    if (!wants.weights) return;
    if (experts.weight_on_input) {
      grads.weights = input_weights_gradient(choices.weights, dx_rows);
      return;
    }
    PairGradParams pairs{};
    pairs.positions = static_cast<const int32_t*>(plan_.rows.map.positions.data);
    pairs.b_out = floats(experts.w_out.bias);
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
    if (wants_w_in_) grads.w_in = gemms_.w_in_gradient();
    if (!dx_rows_.defined()) return;
    CombineParams sum{floats(dx_rows_), plan_.rows.map, plan_.rows.input_weights};
    sum.starts_early = wants_w_in_;
    combine_into(device_, grads.x, sum, {others});
  }

  ExpertGradients grads;

 private:
  // A weight on the input gets its gradient from that of the weighted row.
  static Wanted of_gemms(const Experts& experts, Wanted wants) {
    if (experts.weight_on_input) wants.x |= std::exchange(wants.weights, {}).is_wanted;
    return wants;
  }

  Tensor input_weights_gradient(const Tensor& weights, const Tensor& dx_rows) const {
    const Tensor dweights = device_.empty_like(weights);
    SpreadParams dots{floats(x_),      plan_.rows.map,   nullptr,           RowsOf{x_}.width(),
                      floats(weights), address(dx_rows), writable(dweights)};
    if (weights.numel() > 0) device_.launch(dots);
    return dweights;
  }

  const Device& device_;
  const Tensor& x_;
  ExpertPlan plan_;
  GemmsBackward gemms_;
  bool wants_w_in_;
  Tensor dx_rows_;
};

// The backward of SharedExpert::run().
inline ExpertGradients shared_gradients(const Device& device, const SharedExpert& expert,
                                        const Tensor& x, const Tensor& dy,
                                        const Tensor& pre_activation, const Wanted& wants) {
  Rows rows{every_token(x)};
  const auto row_gradients = [&](const Wanted& wanted) {
    ExpertGradients grads;
    const GemmsBackward gemms(device, expert.matrices, x, dy, {pre_activation}, rows, wanted,
                              &grads);
    if (wanted.w_in) grads.w_in = gemms.w_in_gradient();
    return grads;
  };
  if (!expert.gate.defined()) return row_gradients(wants);
  const Scoring scoring{expert.gate};
  const Tensor logits = scoring.run(device, x, DataType::FLOAT32);
  const Choices gate = Selection{kPlainSigmoid}.run(device, logits);
  rows.weights = float32s(gate.weights);
  Wanted through_gate = wants;
  through_gate.weights = wants.weights || wants.x;
  ExpertGradients grads = row_gradients(through_gate);
  if (!through_gate.weights) return grads;
  const Tensor dlogits = logits_gradient(device, logits, gate.expert_ids,
                                         weights_gradient(device, gate.weights, grads.weights),
                                         kPlainSigmoid, expert.gate.dtype());
  const ScoringGradients of_gate =
      scoring_gradients(device, scoring, x, dlogits, wants.x, wants.weights, false);
  grads.weights = of_gate.weight;
  if (wants.x) grads.x = sum_as(device, x.shape(), x.dtype(), grads.x, of_gate.x);
  return grads;
}

}  // namespace paddle_moe
