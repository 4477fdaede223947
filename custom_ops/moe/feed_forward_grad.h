// The backward of the two GEMMs of feed-forward experts.
#pragma once

#include <optional>

#include "moe/feed_forward.h"
#include "moe/gemm_grad.h"

namespace paddle_moe {

template <class T>
struct OfAdapter {
  T a, b;
};

// Which gradients to compute. `weights` means the routing weights, or a shared expert's gate.
struct Wanted {
  bool x;
  Request weights, w_in, w_out;
  bool b_in, b_out;
  OfAdapter<Request> lora_in, lora_out;

  bool reads_activated() const { return w_out || lora_out.a || lora_out.b; }
  bool has_matrix() const { return w_in || lora_in.a || lora_in.b || reads_activated(); }
};

// Those that were not wanted are undefined.
struct ExpertGradients {
  Tensor x, weights, w_in, w_out, b_in, b_out;
  OfAdapter<Tensor> lora_in, lora_out;
};

// What the forward has saved: see ToSave. If the first is undefined, both are computed again.
struct Saved {
  Tensor pre_activation, projected;
};

// The backward of run_gemms(). With plain matrices, each long launch may begin while the one before
// ends. That depends on the order of the launches, and on how long each tensor lives: see
// kernels/common/launch.cuh.
class GemmsBackward {
 public:
  // Computes every gradient but that of w_in. If the rows have a plan, x's gradient is still
  // [rows,H]. The routing weights' gradient is in parts [any,rows], and lacks the share of b_out.
  GemmsBackward(const Device& device, const Experts& experts, const Tensor& x, const Tensor& dy,
                Saved saved, const Rows& rows, const Wanted& wants, ExpertGradients* grads)
      : device_(device),
        w_in_(experts.w_in.values),
        rows_(rows),
        wants_(wants),
        overlaps_(!experts.w_in.is_quantized() && !experts.has_adapters()) {
    const Segments& segments = rows.segments;
    if (experts.w_in.is_quantized() && (wants.w_in || wants.w_out))
      refuse("a quantised weight has no gradient: train adapters on it, or the unquantised weight");
    if (wants.b_out)
      grads->b_out =
          bias_gradient(device, experts.w_out.bias, {dy, rows.tokens}, segments, rows.weights);
    if (!(wants.x || wants.weights || wants.has_matrix() || wants.b_in)) return;
    if (segments.counts && wants.has_matrix()) order_.emplace(device, segments);
    const bool recomputes = !saved.pre_activation.defined() || segments.rows == 0;
    if (wants.w_in || wants.lora_in.a || recomputes)
      x_ = input_rows(device, x, rows, experts.intermediate());
    const RowsOf dy_rows = rows_for_gemm(device, dy, rows, experts.intermediate());

    // The saved pre-activation must stay intact, for a second backward through the same graph.
    dz_ = device.empty({segments.rows, experts.columns()}, x.dtype());
    if (recomputes) saved = recompute(experts);
    Tensor activated = device.empty({segments.rows, experts.intermediate()}, x.dtype());
    if (wants.x)
      grads->x =
          device.empty(segments.counts ? Shape{segments.rows, last_size(x)} : x.shape(), x.dtype());
    const Destination dw_out =
        wants.w_out ? destination(device, experts.w_out.values, wants.w_out) : Destination{};

    // These three overlap, so all that they write is allocated first: see launch.cuh.
    const GemmParams made_dz =
        through_activation(experts, dy_rows, saved.pre_activation, activated, grads);
    through_first_gemm(experts.w_in, made_dz, saved.projected, grads);
    if (wants.w_out) {
      grads->w_out = weight_gradient(device, dw_out, activated, dy_rows, segments, true,
                                     schedule(3, overlaps_ && wants.x && segments.rows > 0));
    }
    if (wants.b_in) grads->b_in = bias_gradient(device, experts.w_in.bias, {dz_}, segments);
  }

  // Call this only if it was wanted. It is a step of its own so that it can be the last long
  // launch.
  Tensor w_in_gradient() const {
    return weight_gradient(device_, destination(device_, w_in_, wants_.w_in), dz_, x_,
                           rows_.segments, false, schedule(4, false));
  }

 private:
  Saved recompute(const Experts& experts) {
    GemmParams first = experts.first_gemm(x_, rows_, dz_);
    first.activation = Activation{}, first.shape_n = experts.columns();
    return {dz_, run_adapted(device_, first, experts.w_in, x_)};
  }

  // Writes dz, the weighted activation, the parts of the weights' gradient, and the gradients of
  // w_out's adapter. Returns the GEMM that it ran.
  GemmParams through_activation(const Experts& experts, const RowsOf& dy, const Tensor& z,
                                Tensor& activated, ExpertGradients* grads) const {
    const int rows = rows_.segments.rows;
    ActivationGradParams through{floats(z),
                                 address(activated),
                                 rows_.weights,
                                 experts.activation,
                                 address(dz_),
                                 wants_.reads_activated() ? address(activated) : nullptr,
                                 nullptr,
                                 rows,
                                 experts.intermediate()};
    if (wants_.weights) {
      grads->weights = device_.empty({through.dot_parts(), rows}, DataType::FLOAT32);
      through.dots = float32s(grads->weights);
    }
    const Adapter& adapter = experts.w_out.adapter;
    const Tensor projected_dy = Projection(device_, adapter, dy, true, rows_.segments).run(device_);
    GemmParams gemm =
        input_gradient_gemm(activated, dy.matrix, rows_.segments, rows_.tile_counter(1));
    const Tensor w = set_matrix(device_, &gemm, experts.w_out, z.dtype(), projected_dy, true);
    gemm.row_tokens = dy.row_tokens;
    gemm.finished_rows = overlaps_ && wants_.x ? rows_.finished_rows : nullptr;
    if (rows > 0) device_.launch(IntermediateGradParams{gemm, through});

    // The forward's projection of the activation would lack the routing weights.
    const auto& [wants_a, wants_b] = wants_.lora_out;
    const Projection weighted =
        wants_b ? Projection(device_, adapter, {activated}, false, rows_.segments) : Projection();
    grads->lora_out.a = low_rank(adapter.a, wants_a, projected_dy, {activated}, false, weighted);
    grads->lora_out.b = low_rank(adapter.b, wants_b, weighted.rows, dy, true);
    return gemm;
  }

  // Writes the gradients of x's rows and of w_in's adapter.
  void through_first_gemm(const ExpertMatrix& matrix, const GemmParams& made_dz,
                          const Tensor& projected_x, ExpertGradients* grads) const {
    const Segments& segments = rows_.segments;
    const Adapter& adapter = matrix.adapter;
    const auto& [wants_a, wants_b] = wants_.lora_in;
    const Projection of_dz =
        wants_.x || wants_a ? Projection(device_, adapter, {dz_}, true, segments) : Projection();
    grads->lora_in.b = low_rank(adapter.b, wants_b, projected_x, {dz_}, true, of_dz);
    grads->lora_in.a = low_rank(adapter.a, wants_a, of_dz.rows, x_, false);
    if (!wants_.x || segments.rows == 0) return;
    GemmParams gemm = input_gradient_gemm(grads->x, dz_, segments, rows_.tile_counter(2));
    const Tensor w = set_matrix(device_, &gemm, matrix, dz_.dtype(), of_dz.rows, true);
    gemm.follow(made_dz);
    device_.launch(gemm);
  }

  // The gradient of one of an adapter's two matrices, if it is wanted. Either way it runs `beside`,
  // a projection of the same wide rows.
  Tensor low_rank(const Tensor& weight, const Request& request, const Tensor& projected,
                  const RowsOf& wide, bool rank_first, const Projection& beside = {}) const {
    if (!request) {
      beside.run(device_);
      return {};
    }
    const Destination dw = destination(device_, weight, request);
    const WeightGradParams grad =
        weight_gradient_gemm(dw, projected, wide, rows_.segments, rank_first, {order_->experts()});
    device_.launch(AdapterGradParams{grad, beside.gemm});
    return dw.tensor;
  }

  WeightGradSchedule schedule(int counter, bool starts_early) const {
    if (!order_) return {};
    return {order_->experts(), rows_.tile_counter(counter), starts_early};
  }

  const Device& device_;
  const Tensor w_in_;
  const Rows rows_;
  const Wanted wants_;
  const bool overlaps_;
  std::optional<ExpertOrder> order_;
  RowsOf x_;
  Tensor dz_;
};

}  // namespace paddle_moe
