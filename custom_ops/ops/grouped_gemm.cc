// x [M,P], w [E,P,N] or [E,N,P], counts [E], bias [E,N] or [E,1,N] → y [M,N], or [M,N/2] if gated.
// The masked op takes x [E,M,P] and gives y [E,M,N]. Options: see support/grouped_gemm.h.
// The trainable op serves both, and has a third option: whether it is masked.
#include "ops/support/grouped_gemm.h"

namespace paddle_moe::grouped_gemm {

std::vector<Tensor> forward(const Tensor& x, const Tensor& w, const Tensor& counts,
                            const OptionalTensor& bias, const IntOptions& ints,
                            const FloatOptions& reals) {
  return {run_grouped_gemm(x, w, counts, bias, ints, reals, false)};
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape& w, const Shape&, const OptionalShape&,
                                const IntOptions& ints, const FloatOptions& reals) {
  return {grouped_gemm_shape(x, w, ints)};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&,
                                   const OptionalDataType&) {
  return {x};
}

}  // namespace paddle_moe::grouped_gemm

namespace paddle_moe::masked_grouped_gemm {

std::vector<Tensor> forward(const Tensor& x, const Tensor& w, const Tensor& counts,
                            const OptionalTensor& bias, const IntOptions& ints,
                            const FloatOptions& reals) {
  return {run_grouped_gemm(x, w, counts, bias, ints, reals, true)};
}

using grouped_gemm::infer_dtypes;
using grouped_gemm::infer_shapes;

}  // namespace paddle_moe::masked_grouped_gemm

namespace paddle_moe::trainable_grouped_gemm {

enum Input { kX, kW, kCounts, kBias };

std::vector<Tensor> forward(const Tensor& x, const Tensor& w, const Tensor& counts,
                            const Tensor& bias, const IntOptions& ints, const FloatOptions& reals) {
  const Training training(ints);
  return {run_grouped_gemm(x, w, counts, training.given(kBias, bias), training.own, reals,
                           option(training.own, 2, 0))};
}

// With an activation it multiplies again, for the pre-activation.
std::vector<Tensor> backward(const Tensor& x, const Tensor& w, const Tensor& counts,
                             const Tensor& bias, const Tensor& dy, const IntOptions& ints,
                             const FloatOptions& reals) {
  const Training training(ints);
  const bool trans_b = option(training.own, 0, 0);
  const Activation activation = activation_option(training.own, 1, reals);
  const Device device("x", x);
  check_gradient(device, dy, grouped_gemm_shape(x.shape(), w.shape(), training.own), x.dtype());
  const GivenPlan plan(device, x, counts, w.shape()[0]);
  Tensor dz = dy, dx, dw, dbias;
  if (!activation.is_identity()) {
    dz = device.empty(with_last(x.shape(), w.shape()[trans_b ? 1 : 2]), x.dtype());
    multiply_rows(device, plan, x, w, trans_b, training.given(kBias, bias), Activation{}, dz);
    const auto [rows, shape_n] = check_matrix("y", dy);
    if (rows > 0)
      device.launch(ActivationGradParams{floats(dz), address(dy), nullptr, activation, address(dz),
                                         nullptr, nullptr, rows, shape_n});
  }
  if (training.wants(kX)) dx = device.empty_like(x);
  const Rows rows = plan.run(device, dx, true);
  if (training.wants(kX))
    input_gradient(device, dx, dz, w, trans_b, rows.segments, rows.tile_counters);
  if (training.wants(kW)) {
    const ExpertOrder order(device, rows.segments);
    dw = device.empty_like(w);
    weight_gradient(device, dw, dz, {x}, rows.segments, trans_b,
                    {order.experts(), order.tile_counter()});
  }
  if (training.wants(kBias)) dbias = bias_gradient(device, bias, {dz}, rows.segments);
  return or_stand_ins(device, {{dx, x}, {dw, w}, {dbias, bias}});
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape& w, const Shape&, const Shape&,
                                const IntOptions& ints, const FloatOptions& reals) {
  return {grouped_gemm_shape(x, w, Training(ints).own)};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&,
                                   const DataType&) {
  return {x};
}

}  // namespace paddle_moe::trainable_grouped_gemm

PADDLE_MOE_OP(grouped_gemm).Inputs({"x", "w", "counts", paddle::Optional("bias")}).Outputs({"y"});
PADDLE_MOE_OP(masked_grouped_gemm)
    .Inputs({"x", "w", "counts", paddle::Optional("bias")})
    .Outputs({"y"});
PADDLE_MOE_OP(trainable_grouped_gemm).Inputs({"x", "w", "counts", "bias"}).Outputs({"y"});
PADDLE_MOE_GRAD_OP(trainable_grouped_gemm)
    .Inputs({"x", "w", "counts", "bias", paddle::Grad("y")})
    .Outputs(paddle_moe::gradients_of({"x", "w", "bias"}));
