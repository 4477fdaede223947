// x [..., H], expert_ids and weights [..., K], w_in [E,H,2I] or [E,H,I], w_out [E,I,H],
// b_in and b_out [E,N] or [E,1,N] → y like x.
#include "ops/arguments.h"

namespace paddle_moe::fused_experts {

MOE_INPUTS(x, expert_ids, weights, w_in, w_out, OPTIONAL(b_in), OPTIONAL(b_out));

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("x", in.x, options.batch_invariant);
  return {check_and_run_routed(device, {in.x}, {in.weights, in.expert_ids},
                               routed_experts_of(in, options), limits_of(options))};
}

constexpr auto infer_shapes = like_x, infer_dtypes = like_x;

MOE_OP(fused_experts, y);

}  // namespace paddle_moe::fused_experts

namespace paddle_moe::trainable_fused_experts {

MOE_INPUTS(x, expert_ids, weights, w_in, w_out, b_in, b_out);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("x", in.x, options.batch_invariant);
  Tensor z;
  const Tensor y = check_and_run_routed(device, {in.x}, {in.weights, in.expert_ids},
                                        routed_experts_of(in, options), limits_of(options),
                                        {to_save(&z, options)});
  return {y, or_one_row(device, z, in.x, in.w_in)};
}

constexpr auto infer_shapes = shapes_of_y_and_z;
constexpr auto infer_dtypes = dtypes_of_y_and_z;

MOE_OP(trainable_fused_experts, y, z);

MOE_GRAD_INPUTS(x, expert_ids, weights, w_in, w_out, b_in, b_out, z, GRAD(y));

Tensors backward(const GradInputs<Tensor>& in, const Options& options) {
  const Device device("x", in.x);
  check_gradient(device, in.d_y, in.x.shape(), in.x.dtype());
  const auto wants = wanted_gradients<Inputs>(options);
  RoutedBackward routed(device, in.x, in.d_y, {in.weights, in.expert_ids},
                        routed_experts_of(in, options), {if_saved(in.z, options)},
                        limits_of(options), wanted_of_experts(wants, wants.weights));
  routed.finish();
  const ExpertGradients& d = routed.grads;
  return {d.x, d.weights, d.w_in, d.w_out, d.b_in, d.b_out};
}

MOE_GRAD_OP(trainable_fused_experts, x, weights, w_in, w_out, b_in, b_out);

}  // namespace paddle_moe::trainable_fused_experts

// The values and scales are in kernel order.
namespace paddle_moe::quantized_experts {

MOE_INPUTS(x, expert_ids, weights, w_in, w_out, OPTIONAL(b_in), OPTIONAL(b_out), w_in_scales,
           w_out_scales);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("x", in.x, options.batch_invariant);
  const Experts experts = with_format_of(device, routed_experts_of(in, options), in, options);
  return {check_and_run_routed(device, {in.x}, {in.weights, in.expert_ids}, experts,
                               limits_of(options))};
}

constexpr auto infer_shapes = like_x, infer_dtypes = like_x;

MOE_OP(quantized_experts, y);

MOE_GRAD_INPUTS(x, weights, GRAD(y));

constexpr auto backward = refuse_gradient;

MOE_GRAD_OP(quantized_experts, x, weights);

}  // namespace paddle_moe::quantized_experts

// quantized_experts on x as e4m3 values [..., H], with x_scales [..., ⌈H/128⌉]. y has `dtype`.
namespace paddle_moe::fp8_experts {

MOE_INPUTS(x, x_scales, expert_ids, weights, w_in, w_out, OPTIONAL(b_in), OPTIONAL(b_out),
           w_in_scales, w_out_scales);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("x", in.x, options.batch_invariant);
  const QuantizedRows rows = given_rows(device, format_of(options.format), in.x, in.x_scales);
  if (options.weight_on_input)
    refuse("weight_on_input needs x unquantised: weight x before you quantise it");
  const Experts experts = with_format_of(device, routed_experts_of(in, options), in, options);
  const Tensor like_y = device.empty(in.x.shape(), dtype_of(options.dtype));
  return {check_and_run_routed(device, {like_y, rows}, {in.weights, in.expert_ids}, experts,
                               limits_of(options))};
}

constexpr auto infer_shapes = like_x;

DataTypes infer_dtypes(const Inputs<DataType>&, const Options& options) {
  return {dtype_of(options.dtype)};
}

MOE_OP(fp8_experts, y);

MOE_GRAD_INPUTS(x_scales, weights, GRAD(y));

constexpr auto backward = refuse_gradient;

MOE_GRAD_OP(fp8_experts, x_scales, weights);

}  // namespace paddle_moe::fp8_experts

// The trainable variant that also takes quantised matrices and adapters, and can write to
// main_grad. Its last output is x · lora_in_a.
namespace paddle_moe::extended_experts {

MOE_INPUTS(x, expert_ids, weights, w_in, w_out, b_in, b_out, w_in_scales, w_out_scales, lora_in_a,
           lora_in_b, lora_out_a, lora_out_b);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("x", in.x, options.batch_invariant);
  const Experts experts = extended_experts_of(device, in, options);
  Tensor z, projected;
  const Tensor y =
      check_and_run_routed(device, {in.x}, {in.weights, in.expert_ids}, experts, limits_of(options),
                           saves_rows(experts, options) ? ToSave{&z, &projected} : ToSave{});
  return {y, or_one_row(device, z, in.x, kAbsent), or_one_row(device, projected, in.x, kAbsent)};
}

constexpr auto infer_shapes = [](const auto& in) { return Shapes{in.x, kSavedShape, kSavedShape}; };
constexpr auto infer_dtypes = [](const auto& in) { return DataTypes(3, in.x); };

MOE_OP(extended_experts, y, z, projected);

MOE_GRAD_INPUTS(x, expert_ids, weights, w_in, w_out, b_in, b_out, w_in_scales, w_out_scales,
                lora_in_a, lora_in_b, lora_out_a, lora_out_b, z, projected, GRAD(y));

Tensors backward(const GradInputs<Tensor>& in, const Options& options,
                 const Inputs<Request>& wants) {
  const Device device("x", in.x);
  check_gradient(device, in.d_y, in.x.shape(), in.x.dtype());
  const Experts experts = extended_experts_of(device, in, options);
  RoutedBackward routed(device, in.x, in.d_y, {in.weights, in.expert_ids}, experts,
                        saves_rows(experts, options) ? Saved{in.z, in.projected} : Saved{},
                        limits_of(options), wanted_with_adapters(wants, wants.weights));
  routed.finish();
  const ExpertGradients& d = routed.grads;
  return {d.x,     d.weights,   d.w_in,      d.w_out,      d.b_in,
          d.b_out, d.lora_in.a, d.lora_in.b, d.lora_out.a, d.lora_out.b};
}

constexpr NameList kMatrices{"w_in, w_out, lora_in_a, lora_in_b, lora_out_a, lora_out_b"};

MOE_GRAD_OP_WITH_MAIN_GRAD(extended_experts, x, weights, w_in, w_out, b_in, b_out, lora_in_a,
                           lora_in_b, lora_out_a, lora_out_b);

}  // namespace paddle_moe::extended_experts
