// The backward of FeedForward::run(). The order of its launches lets each long one begin in the
// tail of the one before, and so does the time for which it holds its tensors.
#pragma once

#include <optional>

#include "ops/support/feed_forward.h"
#include "ops/support/products_grad.h"

namespace paddle_moe {

struct Wanted {
  bool x, weights, w_in, w_out, b_in, b_out;
};

// Those that were not wanted are undefined.
struct ExpertGradients {
  Tensor x, weights, w_in, w_out, b_in, b_out;
};

class FeedForwardBackward {
 public:
  // Makes every gradient but w_in's. With a plan, x's is still [rows,H], and the weights' is in
  // parts [any,rows] and lacks b_out's share. `kept` is the pre-activation, or undefined.
  FeedForwardBackward(const Device& device, const FeedForward& experts, const Tensor& x,
                      const Tensor& dy, const Tensor& kept, const Rows& rows, const Wanted& wants,
                      ExpertGradients* grads)
      : device_(device), w_in_(experts.w_in), rows_(rows) {
    const Segments& segments = rows.segments;
    if (wants.b_out)
      grads->b_out =
          bias_gradient(device, *experts.b_out, {dy, rows.tokens}, segments, rows.weights);
    if (!(wants.x || wants.weights || wants.w_in || wants.w_out || wants.b_in)) return;
    if (segments.counts && (wants.w_in || wants.w_out)) order_.emplace(device, segments);
    if (wants.w_in || !kept.defined()) x_ = rows_for_products(device, x, rows, experts.inner());
    const RowsOf dy_rows = rows_for_products(device, dy, rows, experts.inner());

    // What was kept must survive, for a second backward through the same graph.
    dz_ = device.empty({segments.rows, experts.columns()}, x.dtype());
    if (!kept.defined()) recompute(experts);
    Tensor activated = device.empty({segments.rows, experts.inner()}, x.dtype());
    if (wants.x)
      grads->x =
          device.empty(segments.counts ? Shape{segments.rows, last_size(x)} : x.shape(), x.dtype());
    if (wants.w_out) grads->w_out = device.empty_like(experts.w_out);

    // These three overlap, so all that they write is allocated first: see launch.cuh.
    const GemmParams inner =
        through_activation(experts, dy_rows, kept.defined() ? kept : dz_, activated, wants, grads);
    if (wants.x)
      input_gradient(device, grads->x, dz_, w_in_, false, segments, rows.tile_counter(2), inner);
    if (wants.w_out) {
      weight_gradient(device, grads->w_out, activated, dy_rows, segments, true,
                      schedule(3, wants.x && segments.rows > 0));
    }
    if (wants.b_in) grads->b_in = bias_gradient(device, *experts.b_in, {dz_}, segments);
  }

  // Only if it was wanted. It comes apart so that it can be the last long launch.
  Tensor w_in_gradient() const {
    Tensor dw = device_.empty_like(w_in_);
    weight_gradient(device_, dw, dz_, x_, rows_.segments, false, schedule(4, false));
    return dw;
  }

 private:
  void recompute(const FeedForward& experts) {
    GemmParams first = experts.first_product(x_, rows_, dz_);
    first.activation = Activation{}, first.shape_n = experts.columns();
    if (rows_.segments.rows > 0) device_.launch(first);
  }

  // Writes dz, the weighted activation and the parts of the weights' gradient. Returns its product.
  GemmParams through_activation(const FeedForward& experts, const RowsOf& dy, const Tensor& z,
                                Tensor& activated, const Wanted& wants,
                                ExpertGradients* grads) const {
    const int rows = rows_.segments.rows;
    ActivationGradParams through{floats(z),      address(activated),
                                 rows_.weights,  experts.activation,
                                 address(dz_),   wants.w_out ? address(activated) : nullptr,
                                 nullptr,        rows,
                                 experts.inner()};
    if (wants.weights) {
      grads->weights = device_.empty({through.dot_parts(), rows}, DataType::FLOAT32);
      through.dots = float32s(grads->weights);
    }
    GemmParams inner{floats(dy.matrix), dy.row_tokens, unquantized(floats(experts.w_out), true)};
    inner.out = writable(activated);
    inner.segments = rows_.segments;
    inner.tile_counter = rows_.tile_counter(1);
    inner.shape_k = dy.width(), inner.shape_n = experts.inner();
    inner.finished_rows = wants.x ? rows_.finished_rows : nullptr;
    if (rows > 0) device_.launch(IntermediateGradParams{inner, through});
    return inner;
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

}  // namespace paddle_moe
