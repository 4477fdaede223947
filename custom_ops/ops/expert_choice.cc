// Expert choice, where each expert picks its tokens from each sequence.
#include "moe/expert_choice.h"

#include "ops/arguments.h"

// x [B,S,H], gate [B,S,E], weights and biases as in fused_experts, mask [B,S] → y like x.
namespace paddle_moe::expert_choice {

MOE_INPUTS(x, gate, w_in, w_out, OPTIONAL(b_in), OPTIONAL(b_out), OPTIONAL(mask));

template <class AnyInputs, class AnyOptions>
ExpertChoice layer_of(const AnyInputs& in, const AnyOptions& options) {
  return {in.gate,
          in.mask,
          experts_of(in, options),
          options.capacity,
          options.capacity_factor,
          options.residual != 0};
}

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("x", in.x);
  return {layer_of(in, options).check_and_run(device, in.x)};
}

constexpr auto infer_shapes = like_x, infer_dtypes = like_x;

MOE_OP(expert_choice, y);

}  // namespace paddle_moe::expert_choice

namespace paddle_moe::trainable_expert_choice {

MOE_INPUTS(x, gate, w_in, w_out, b_in, b_out, mask);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("x", in.x);
  Tensor z;
  const ExpertChoice layer = expert_choice::layer_of(in, options);
  const Tensor y = layer.check_and_run(device, in.x, to_save(&z, options));
  return {y, or_one_row(device, z, in.x, in.w_in)};
}

constexpr auto infer_shapes = shapes_of_y_and_z;
constexpr auto infer_dtypes = dtypes_of_y_and_z;

MOE_OP(trainable_expert_choice, y, z);

MOE_GRAD_INPUTS(x, gate, w_in, w_out, b_in, b_out, mask, z, GRAD(y));

Tensors backward(const GradInputs<Tensor>& in, const Options& options) {
  const Device device("x", in.x);
  const auto wants = wanted_gradients<Inputs>(options);
  const ExpertChoice layer = expert_choice::layer_of(in, options);
  const ExpertGradients d = layer.gradients(device, in.x, in.d_y, if_saved(in.z, options),
                                            wanted_of_experts(wants, wants.gate));
  return {d.x, d.weights, d.w_in, d.w_out, d.b_in, d.b_out};
}

MOE_GRAD_OP(trainable_expert_choice, x, gate, w_in, w_out, b_in, b_out);

}  // namespace paddle_moe::trainable_expert_choice

// gate [B,S,E], mask [B,S] → weights float32 and token_ids int32, both [B,E,capacity].
namespace paddle_moe::expert_choice_route {

MOE_INPUTS(gate, OPTIONAL(mask));

constexpr auto forward = [](const auto& in, const auto& options) {
  const Device device("gate", in.gate);
  ExpertChoiceParams choice = expert_choice_of(device, in.gate, in.mask);
  choice.capacity = options.capacity;
  return chosen_tokens(device, choice);
};

constexpr auto infer_shapes = [](const auto& in, const auto& options) {
  return Shapes(2, Shape{axis(in.gate, 0), axis(in.gate, 2), options.capacity});
};

constexpr auto infer_dtypes = [](const auto&) {
  return DataTypes{DataType::FLOAT32, DataType::INT32};
};

MOE_OP(expert_choice_route, weights, token_ids);

}  // namespace paddle_moe::expert_choice_route

namespace paddle_moe::trainable_expert_choice_route {

MOE_INPUTS(gate, mask);

using expert_choice_route::forward;
using expert_choice_route::infer_dtypes, expert_choice_route::infer_shapes;

MOE_OP(trainable_expert_choice_route, weights, token_ids);

MOE_GRAD_INPUTS(gate, mask, GRAD(weights));

Tensors backward(const GradInputs<Tensor>& in, const Options& options) {
  const Device device("gate", in.gate);
  ExpertChoiceParams choice = expert_choice_of(device, in.gate, in.mask);
  choice.capacity = options.capacity;
  return {chosen_tokens_gradient(device, in.gate, choice, in.d_weights)};
}

MOE_GRAD_OP(trainable_expert_choice_route, gate);

}  // namespace paddle_moe::trainable_expert_choice_route
