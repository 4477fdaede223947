// masked_grouped_gemm in FP8, on DeepGEMM's operands: x [E,M,P] with x_scales [E,M,⌈P/128⌉], w
// [E,N,P] with w_scales [E,⌈N/128⌉,⌈P/128⌉], counts [E], bias → y [E,M,N], or [E,M,N/2] if gated.
// int options: activation, y's dtype
#include "ops/support/grouped_gemm.h"

namespace paddle_moe::fp8_masked_gemm {

Shape out_shape(const Shape& x, const Shape& w, const IntOptions& ints) {
  return grouped_gemm_shape(x, w, {true, option(ints, 0, 0)});
}

// Checks all but the counts and the bias.
void check_operands(const Device& device, const Tensor& x, const Tensor& x_scales, const Tensor& w,
                    const Tensor& w_scales, Activation activation) {
  check_e4m3("x's values", x);
  const int shape_k = check_rank("x's values", x, 3, "[E, M, P]").width;
  device.check_here("w's values", w);
  check_e4m3("w's values", w);
  check_weight_rank("w's values", w, 3, "[E, N, P]");
  const int64_t experts = x.dims()[0], columns = w.dims()[1],
                blocks = ceil_div(shape_k, kScaleBlock);
  check_range("the number of experts", experts, 1, kMaxExperts);
  check_shape("w's values", w, {experts, columns, shape_k}, "[E, N, P]");
  check_halves(columns, activation);
  check_scales(device, "x's scales", x_scales, {experts, x.dims()[1], blocks}, "[E, M, ⌈P/128⌉]");
  check_scales(device, "w's scales", w_scales, {experts, ceil_div(columns, kScaleBlock), blocks},
               "[E, ⌈N/128⌉, ⌈P/128⌉]");
}

std::vector<Tensor> forward(const Tensor& x, const Tensor& x_scales, const Tensor& w,
                            const Tensor& w_scales, const Tensor& counts,
                            const OptionalTensor& bias, const IntOptions& ints,
                            const FloatOptions& reals) {
  const Activation activation = activation_option(ints, 0, reals);
  const DataType dtype = dtype_option(ints, 1);
  const Device device("x", x);
  check_operands(device, x, x_scales, w, w_scales, activation);
  const int experts = w.dims()[0], columns = w.dims()[1];
  if (bias) {
    device.check_here("bias", *bias);
    check_dtype("bias", *bias, {dtype}, " like the output");
    check_bias_shape("bias", *bias, experts, columns);
  }
  const GivenPlan plan(device, x, counts, experts);
  Tensor y = device.empty(out_shape(x.shape(), w.shape(), ints), dtype);
  if (x.numel() == 0) return {y};

  // The kernels scale gate and up apart. Where a block of w holds both, they only multiply.
  const int shape_n = last_size(y);
  const bool fuses = !is_gated(activation) || shape_n % kScaleBlock == 0;
  Tensor z = fuses ? y : device.empty(with_last(x.shape(), columns), dtype);
  const Rows rows = plan.run(device, z);
  GemmParams gemm{{address(x), DType::kFloat8E4m3},
                  nullptr,
                  {address(w), DType::kFloat8E4m3, true, kBlockScaledFormat, address(w_scales)},
                  floats(bias)};
  gemm.activation = fuses ? activation : Activation{};
  gemm.out = writable(z);
  gemm.segments = rows.segments;
  gemm.tile_counter = rows.tile_counters;
  gemm.shape_k = last_size(x), gemm.shape_n = last_size(z);
  gemm.x_scales = float32s(x_scales);
  device.launch(gemm);
  // The activation's gradient kernel also gives its value. The gradient lands in z, unused.
  if (!fuses) {
    device.launch(ActivationGradParams{floats(z), address(y), nullptr, activation, address(z),
                                       address(y), nullptr, rows.segments.rows, shape_n});
  }
  return {y};
}

std::vector<Tensor> backward(const Tensor&, const Tensor&, const Tensor&, const IntOptions&,
                             const FloatOptions& reals) {
  refuse_gradient();
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape&, const Shape& w, const Shape&,
                                const Shape&, const OptionalShape&, const IntOptions& ints,
                                const FloatOptions& reals) {
  return {out_shape(x, w, ints)};
}

std::vector<DataType> infer_dtypes(const DataType&, const DataType&, const DataType&,
                                   const DataType&, const DataType&, const OptionalDataType&,
                                   const IntOptions& ints, const FloatOptions& reals) {
  return {dtype_option(ints, 1)};
}

}  // namespace paddle_moe::fp8_masked_gemm

PADDLE_MOE_OP(fp8_masked_gemm)
    .Inputs({"x", "x_scales", "w", "w_scales", "counts", paddle::Optional("bias")})
    .Outputs({"y"});
PADDLE_MOE_GRAD_OP(fp8_masked_gemm)
    .Inputs({"x_scales", "w_scales", paddle::Grad("y")})
    .Outputs(paddle_moe::gradients_of({"x_scales", "w_scales"}));
