// x [..., H], w_in [H,2I] or [H,I], w_out [I,H], gate [1,H], add_to like x → y like x.
#include "ops/arguments.h"

namespace paddle_moe::shared_expert {

MOE_INPUTS(x, w_in, w_out, OPTIONAL(gate), OPTIONAL(add_to));

template <class AnyInputs, class AnyOptions>
SharedExpert expert_of(const AnyInputs& in, const AnyOptions& options) {
  return {{{in.w_in}, {in.w_out}, activation_of(options)}, in.gate};
}

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("x", in.x, options.batch_invariant);
  return {expert_of(in, options).check_and_run(device, in.x, in.add_to)};
}

constexpr auto infer_shapes = like_x, infer_dtypes = like_x;

MOE_OP(shared_expert, y);

}  // namespace paddle_moe::shared_expert

namespace paddle_moe::trainable_shared_expert {

MOE_INPUTS(x, w_in, w_out, gate, add_to);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("x", in.x, options.batch_invariant);
  const SharedExpert expert = shared_expert::expert_of(in, options);
  Tensor z;
  const Tensor y = expert.check_and_run(device, in.x, in.add_to, to_save(&z, options));
  return {y, or_one_row(device, z, in.x, in.w_in)};
}

constexpr auto infer_shapes = shapes_of_y_and_z;
constexpr auto infer_dtypes = dtypes_of_y_and_z;

MOE_OP(trainable_shared_expert, y, z);

MOE_GRAD_INPUTS(x, w_in, w_out, gate, add_to, z, GRAD(y));

template <class AnyInputs, class Flags>
Tensors gradients(const Device& device, const SharedExpert& expert, const AnyInputs& in,
                  const Tensor& z, const Flags& wants) {
  check_gradient(device, in.d_y, in.x.shape(), in.x.dtype());
  const ExpertGradients d = shared_gradients(device, expert, in.x, in.d_y, z,
                                             {wants.x, wants.gate, wants.w_in, wants.w_out});
  // This is a copy of dy, because Paddle adds to gradients in place.
  const Tensor d_add_to =
      wants.add_to ? sum_as(device, in.x.shape(), in.x.dtype(), in.d_y) : Tensor();
  return {d.x, d.w_in, d.w_out, d.weights, d_add_to};
}

Tensors backward(const GradInputs<Tensor>& in, const Options& options) {
  return gradients(Device("x", in.x), shared_expert::expert_of(in, options), in,
                   if_saved(in.z, options), wanted_gradients<Inputs>(options));
}

MOE_GRAD_OP(trainable_shared_expert, x, w_in, w_out, gate, add_to);

}  // namespace paddle_moe::trainable_shared_expert

// The values and scales are in kernel order.
namespace paddle_moe::quantized_shared_expert {

MOE_INPUTS(x, w_in, w_out, OPTIONAL(gate), OPTIONAL(add_to), w_in_scales, w_out_scales);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("x", in.x, options.batch_invariant);
  const Experts matrices =
      with_format_of(device, shared_expert::expert_of(in, options).matrices, in, options);
  return {SharedExpert{matrices, in.gate}.check_and_run(device, in.x, in.add_to)};
}

constexpr auto infer_shapes = like_x, infer_dtypes = like_x;

MOE_OP(quantized_shared_expert, y);

MOE_GRAD_INPUTS(x, GRAD(y));

constexpr auto backward = refuse_gradient;

MOE_GRAD_OP(quantized_shared_expert, x);

}  // namespace paddle_moe::quantized_shared_expert

// The trainable variant that also takes quantised matrices, and can write to main_grad.
namespace paddle_moe::extended_shared_expert {

MOE_INPUTS(x, w_in, w_out, gate, add_to, w_in_scales, w_out_scales);

template <class AnyInputs>
SharedExpert expert_of(const Device& device, const AnyInputs& in, const Options& options) {
  return {with_any_format(device, shared_expert::expert_of(in, options).matrices, in, options),
          in.gate};
}

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("x", in.x, options.batch_invariant);
  const SharedExpert expert = expert_of(device, in, options);
  Tensor z;
  const Tensor y = expert.check_and_run(device, in.x, in.add_to,
                                        saves_rows(expert.matrices, options) ? &z : nullptr);
  return {y, or_one_row(device, z, in.x, kAbsent)};
}

constexpr auto infer_shapes = [](const auto& in) { return Shapes{in.x, kSavedShape}; };
constexpr auto infer_dtypes = dtypes_of_y_and_z;

MOE_OP(extended_shared_expert, y, z);

MOE_GRAD_INPUTS(x, w_in, w_out, gate, add_to, w_in_scales, w_out_scales, z, GRAD(y));

Tensors backward(const GradInputs<Tensor>& in, const Options& options,
                 const Inputs<Request>& wants) {
  const Device device("x", in.x);
  const SharedExpert expert = expert_of(device, in, options);
  const Tensor& z = saves_rows(expert.matrices, options) ? in.z : kAbsent;
  return trainable_shared_expert::gradients(device, expert, in, z, wants);
}

constexpr NameList kMatrices{"w_in, w_out, gate"};

MOE_GRAD_OP_WITH_MAIN_GRAD(extended_shared_expert, x, w_in, w_out, gate, add_to);

}  // namespace paddle_moe::extended_shared_expert
