// The backward of experts.h. It plans again instead of saving the plan, which is quick and gives
// the same rows.
#pragma once

#include <optional>
#include <utility>

#include "kernels/rows/pair_grad.h"
#include "moe/experts.h"
#include "moe/routing_grad.h"

namespace paddle_moe {

// Which gradients to compute. `weights` means the routing weights, or a shared expert's gate.
struct Wanted {
  bool x, weights, w_in, w_out, b_in, b_out;
};

// Those that were not wanted are undefined.
struct ExpertGradients {
  Tensor x, weights, w_in, w_out, b_in, b_out;
};

// The backward of run_gemms(). Each long launch may begin while the one before ends. That depends
// on the order of the launches, and on how long each tensor lives: see kernels/common/launch.cuh.
class GemmsBackward {
 public:
  // Computes every gradient but that of w_in. If the rows have a plan, x's gradient is still
  // [rows,H]. The routing weights' gradient is in parts [any,rows], and lacks the share of b_out.
  // If `pre_activation` is undefined, it is computed again.
  GemmsBackward(const Device& device, const Experts& experts, const Tensor& x, const Tensor& dy,
                const Tensor& pre_activation, const Rows& rows, const Wanted& wants,
                ExpertGradients* grads)
      : device_(device), w_in_(experts.w_in.values), rows_(rows) {
    const Segments& segments = rows.segments;
    if (wants.b_out)
      grads->b_out =
          bias_gradient(device, experts.w_out.bias, {dy, rows.tokens}, segments, rows.weights);
    if (!(wants.x || wants.weights || wants.w_in || wants.w_out || wants.b_in)) return;
    if (segments.counts && (wants.w_in || wants.w_out)) order_.emplace(device, segments);
    if (wants.w_in || !pre_activation.defined())
      x_ = input_rows(device, x, rows, experts.intermediate());
    const RowsOf dy_rows = rows_for_gemm(device, dy, rows, experts.intermediate());

    // The saved pre-activation must stay intact, for a second backward through the same graph.
    dz_ = device.empty({segments.rows, experts.columns()}, x.dtype());
    if (!pre_activation.defined()) recompute(experts);
    Tensor activated = device.empty({segments.rows, experts.intermediate()}, x.dtype());
    if (wants.x)
      grads->x =
          device.empty(segments.counts ? Shape{segments.rows, last_size(x)} : x.shape(), x.dtype());
    if (wants.w_out) grads->w_out = device.empty_like(experts.w_out.values);

    // These three overlap, so all that they write is allocated first: see launch.cuh.
    const GemmParams made_dz = through_activation(
        experts, dy_rows, pre_activation.defined() ? pre_activation : dz_, activated, wants, grads);
    if (wants.x)
      input_gradient(device, grads->x, dz_, w_in_, false, segments, rows.tile_counter(2), made_dz);
    if (wants.w_out) {
      weight_gradient(device, grads->w_out, activated, dy_rows, segments, true,
                      schedule(3, wants.x && segments.rows > 0));
    }
    if (wants.b_in) grads->b_in = bias_gradient(device, experts.w_in.bias, {dz_}, segments);
  }

  // Call this only if it was wanted. It is a step of its own so that it can be the last long
  // launch.
  Tensor w_in_gradient() const {
    Tensor dw = device_.empty_like(w_in_);
    weight_gradient(device_, dw, dz_, x_, rows_.segments, false, schedule(4, false));
    return dw;
  }

 private:
  void recompute(const Experts& experts) {
    GemmParams first = experts.first_gemm(x_, rows_, dz_);
    first.activation = Activation{}, first.shape_n = experts.columns();
    if (rows_.segments.rows > 0) device_.launch(first);
  }

  // Writes dz, the weighted activation and the parts of the weights' gradient. Returns the GEMM
  // that it ran.
  GemmParams through_activation(const Experts& experts, const RowsOf& dy, const Tensor& z,
                                Tensor& activated, const Wanted& wants,
                                ExpertGradients* grads) const {
    const int rows = rows_.segments.rows;
    ActivationGradParams through{floats(z),
                                 address(activated),
                                 rows_.weights,
                                 experts.activation,
                                 address(dz_),
                                 wants.w_out ? address(activated) : nullptr,
                                 nullptr,
                                 rows,
                                 experts.intermediate()};
    if (wants.weights) {
      grads->weights = device_.empty({through.dot_parts(), rows}, DataType::FLOAT32);
      through.dots = float32s(grads->weights);
    }
    GemmParams gemm{floats(dy.matrix), dy.row_tokens,
                    unquantized(floats(experts.w_out.values), true)};
    gemm.out = writable(activated);
    gemm.segments = rows_.segments;
    gemm.tile_counter = rows_.tile_counter(1);
    gemm.shape_k = dy.width(), gemm.shape_n = experts.intermediate();
    gemm.finished_rows = wants.x ? rows_.finished_rows : nullptr;
    if (rows > 0) device_.launch(IntermediateGradParams{gemm, through});
    return gemm;
  }

  WeightGradSchedule schedule(int counter, bool starts_early) const {
    if (!order_) return {};
    return {order_->experts(), rows_.tile_counter(counter), starts_early};
  }

  const Device& device_;
  const Tensor w_in_;
  const Rows rows_;
  std::optional<ExpertOrder> order_;
  RowsOf x_;
  Tensor dz_;
};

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
                 const Experts& experts, const Tensor& pre_activation, const RowLimits& limits,
                 const Wanted& wants)
      : device_(device),
        x_(x),
        plan_(device, choices, experts.count(), limits,
              experts.weight_on_input ? Weighing::kInputs : Weighing::kRows),
        gemms_(device, experts, x, dy, pre_activation, plan_.rows, of_gemms(experts, wants),
               &grads),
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
    if (experts.weight_on_input) wants.x |= std::exchange(wants.weights, false);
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
    const GemmsBackward gemms(device, expert.matrices, x, dy, pre_activation, rows, wanted, &grads);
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
