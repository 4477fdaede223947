// One GEMM on rows that the caller has grouped by expert.
#include "moe/grouped_gemm.h"

#include "ops/arguments.h"

// x [M,P], w [E,P,N] or [E,N,P], counts [E], bias [E,N] or [E,1,N] → y [M,N], or [M,N/2] if gated.
namespace paddle_moe::grouped_gemm {

MOE_INPUTS(x, w, counts, OPTIONAL(bias));

template <class AnyInputs, class AnyOptions>
GroupedGemm gemm_of(const AnyInputs& in, const AnyOptions& options) {
  return {in.x, in.w, in.counts, in.bias, options.trans_b != 0, activation_of(options)};
}

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  return {gemm_of(in, options).check_and_run(Device("x", in.x), /*masked=*/false)};
}

constexpr auto infer_shapes = [](const auto& in, const auto& options) {
  return Shapes(1, grouped_gemm_shape(in.x, in.w, options.trans_b, activation_of(options)));
};

constexpr auto infer_dtypes = like_x;

MOE_OP(grouped_gemm, y);

}  // namespace paddle_moe::grouped_gemm

// The same with x [E,M,P] and y [E,M,N].
namespace paddle_moe::masked_grouped_gemm {

MOE_INPUTS(x, w, counts, OPTIONAL(bias));

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  return {grouped_gemm::gemm_of(in, options).check_and_run(Device("x", in.x), /*masked=*/true)};
}

using grouped_gemm::infer_dtypes, grouped_gemm::infer_shapes;

MOE_OP(masked_grouped_gemm, y);

}  // namespace paddle_moe::masked_grouped_gemm

// The trainable variant of both.
namespace paddle_moe::trainable_grouped_gemm {

MOE_INPUTS(x, w, counts, bias);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  return {grouped_gemm::gemm_of(in, options).check_and_run(Device("x", in.x), options.masked)};
}

using grouped_gemm::infer_dtypes, grouped_gemm::infer_shapes;

MOE_OP(trainable_grouped_gemm, y);

MOE_GRAD_INPUTS(x, w, counts, bias, GRAD(y));

Tensors backward(const GradInputs<Tensor>& in, const Options& options) {
  const Device device("x", in.x);
  const auto wants = wanted_gradients<Inputs>(options);
  const GroupedGemm gemm = grouped_gemm::gemm_of(in, options);
  const GemmGradients d = gemm.gradients(device, in.d_y, wants.x, wants.w, wants.bias);
  return {d.x, d.w, d.bias};
}

MOE_GRAD_OP(trainable_grouped_gemm, x, w, bias);

}  // namespace paddle_moe::trainable_grouped_gemm

// masked_grouped_gemm on DeepGEMM's FP8 operands: x [E,M,P] with x_scales [E,M,⌈P/128⌉], and
// w [E,N,P] with w_scales [E,⌈N/128⌉,⌈P/128⌉].
namespace paddle_moe::fp8_masked_gemm {

MOE_INPUTS(x, x_scales, w, w_scales, counts, OPTIONAL(bias));

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Fp8MaskedGemm gemm{in.x,
                           in.x_scales,
                           in.w,
                           in.w_scales,
                           in.counts,
                           in.bias,
                           activation_of(options),
                           dtype_of(options.dtype)};
  return {gemm.check_and_run(Device("x", in.x))};
}

Shapes infer_shapes(const Inputs<Shape>& in, const Options& options) {
  return {grouped_gemm_shape(in.x, in.w, /*trans_b=*/true, activation_of(options))};
}

DataTypes infer_dtypes(const Inputs<DataType>&, const Options& options) {
  return {dtype_of(options.dtype)};
}

MOE_OP(fp8_masked_gemm, y);

MOE_GRAD_INPUTS(x_scales, w_scales, GRAD(y));

constexpr auto backward = refuse_gradient;

MOE_GRAD_OP(fp8_masked_gemm, x_scales, w_scales);

}  // namespace paddle_moe::fp8_masked_gemm

// masked_grouped_gemm on a weight whose values and scales are in kernel order. With x_scales, x is
// e4m3 and y has `dtype`.
namespace paddle_moe::quantized_masked_gemm {

MOE_INPUTS(x, w, w_scales, counts, OPTIONAL(x_scales), OPTIONAL(bias));

DataType y_dtype(DataType x, const Options& options) {
  return is_float(x) ? x : dtype_of(options.dtype);
}

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("x", in.x);
  const QuantizedShapes shapes = weight_shapes(options);
  if (shapes.stack == kUnstacked) refuse("w must have shape [E, P, N], got two axes");
  const QuantizedMaskedGemm gemm{
      in.x,
      in.x_scales,
      in.counts,
      ExpertMatrix{in.w, in.bias}.quantized(device, in.x, shapes.format, in.w_scales, shapes.shape),
      shapes.stack,
      activation_of(options),
      y_dtype(in.x.dtype(), options)};
  return {gemm.check_and_run(device)};
}

Shapes infer_shapes(const Inputs<Shape>& in, const Options& options) {
  return {with_last(in.x, weight_shapes(options).shape.shape_n)};
}

DataTypes infer_dtypes(const Inputs<DataType>& in, const Options& options) {
  return {y_dtype(in.x, options)};
}

MOE_OP(quantized_masked_gemm, y);

MOE_GRAD_INPUTS(x, w_scales, GRAD(y));

constexpr auto backward = refuse_gradient;

MOE_GRAD_OP(quantized_masked_gemm, x, w_scales);

}  // namespace paddle_moe::quantized_masked_gemm
