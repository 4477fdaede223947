// The whole token-choice layer: router_gemm, route, fused_experts and shared_expert in one call.
// x [..., H] → y like x, logits float32 [..., E], weights float32 and expert_ids int32 [..., K].
#include "moe/layer_grad.h"
#include "ops/arguments.h"

namespace paddle_moe::layer {

MOE_INPUTS(x, router_weight, w_in, w_out, OPTIONAL(router_bias), OPTIONAL(selection_bias),
           OPTIONAL(mask), OPTIONAL(b_in), OPTIONAL(b_out), OPTIONAL(shared_w_in),
           OPTIONAL(shared_w_out), OPTIONAL(shared_gate));

template <class AnyInputs, class AnyOptions>
Layer layer_of(const AnyInputs& in, const AnyOptions& options) {
  const Activation shared_activation = activation_of(
      options.shared_activation, options.shared_activation_alpha, options.shared_activation_limit);
  return {Scoring{in.router_weight, in.router_bias}, routing_of(options),
          RowLimits{options.capacity_factor}, routed_experts_of(in, options),
          SharedExpert{{{in.shared_w_in}, {in.shared_w_out}, shared_activation}, in.shared_gate}};
}

template <class AnyInputs, class AnyOptions>
Tensors run(const AnyInputs& in, const AnyOptions& options, const Tensor& given_ids) {
  return layer_of(in, options)
      .run(Device("x", in.x, options.batch_invariant), in.x,
           {in.selection_bias, in.mask, given_ids}, options.only_y);
}

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  return run(in, options, kAbsent);
}

constexpr auto infer_shapes = [](const auto& in, const auto& options) {
  const Shape pairs = with_last(in.x, options.top_k);
  return Shapes{in.x, with_last(in.x, axis(in.router_weight, 0)), pairs, pairs};
};

constexpr auto infer_dtypes = [](const auto& in) {
  return DataTypes{in.x, DataType::FLOAT32, DataType::FLOAT32, DataType::INT32};
};

MOE_OP(layer, y, logits, weights, expert_ids);

}  // namespace paddle_moe::layer

// Its two further outputs are the pre-activations of the routed and the shared experts.
namespace paddle_moe::trainable_layer {

MOE_INPUTS(x, router_weight, w_in, w_out, router_bias, OPTIONAL(selection_bias), OPTIONAL(mask),
           b_in, b_out, shared_w_in, shared_w_out, shared_gate);

template <class AnyInputs, class AnyOptions>
Tensors run(const AnyInputs& in, const AnyOptions& options, const Tensor& given_ids) {
  const Device device("x", in.x, options.batch_invariant);
  Tensor z, shared_z;
  Tensors outputs =
      layer::layer_of(in, options)
          .run(device, in.x, {in.selection_bias, in.mask, given_ids},
               /*only_y=*/false, {to_save(&z, options), nullptr, to_save(&shared_z, options)});
  outputs.push_back(or_one_row(device, z, in.x, in.w_in));
  outputs.push_back(or_one_row(device, shared_z, in.x, in.shared_w_in));
  return outputs;
}

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  return run(in, options, kAbsent);
}

constexpr auto infer_shapes = [](const auto& in, const auto& options) {
  Shapes shapes = layer::infer_shapes(in, options);
  shapes.insert(shapes.end(),
                {pre_activation_shape(in.w_in), pre_activation_shape(in.shared_w_in)});
  return shapes;
};

constexpr auto infer_dtypes = [](const auto& in) {
  DataTypes dtypes = layer::infer_dtypes(in);
  dtypes.insert(dtypes.end(), {in.x, in.x});
  return dtypes;
};

MOE_OP(trainable_layer, y, logits, weights, expert_ids, z, shared_z);

MOE_GRAD_INPUTS(x, router_weight, w_in, w_out, router_bias, b_in, b_out, shared_w_in, shared_w_out,
                shared_gate, logits, weights, expert_ids, z, shared_z, GRAD(y), GRAD(logits));

template <class Flags>
WantedOfLayer wanted_of_layer(const Flags& wants, const Wanted& of_routed) {
  const Wanted of_shared{wants.x, wants.shared_gate, wants.shared_w_in, wants.shared_w_out};
  return {of_routed, of_shared, wants.router_weight, wants.router_bias};
}

Tensors in_order(const LayerGradients& gradients) {
  const auto& [routed, shared, router] = gradients;
  return {routed.x,    router.weight, routed.w_in, routed.w_out, router.bias,
          routed.b_in, routed.b_out,  shared.w_in, shared.w_out, shared.weights};
}

constexpr auto backward = [](const GradInputs<Tensor>& in, const auto& options) -> Tensors {
  const Device device("x", in.x);
  const auto wants = wanted_gradients<Inputs>(options);
  const SavedByLayer saved{in.logits,
                           {in.weights, in.expert_ids},
                           {if_saved(in.z, options)},
                           if_saved(in.shared_z, options)};
  return in_order(layer_gradients(device, layer::layer_of(in, options), in.x, saved, in.d_y,
                                  in.d_logits,
                                  wanted_of_layer(wants, wanted_of_experts(wants, false))));
};

MOE_GRAD_OP(trainable_layer, x, router_weight, w_in, w_out, router_bias, b_in, b_out, shared_w_in,
            shared_w_out, shared_gate);

}  // namespace paddle_moe::trainable_layer

// The experts' values and scales are in kernel order. The shared expert is quantised if it has
// scales.
namespace paddle_moe::quantized_layer {

MOE_INPUTS(x, router_weight, w_in, w_out, OPTIONAL(router_bias), OPTIONAL(selection_bias),
           OPTIONAL(mask), OPTIONAL(b_in), OPTIONAL(b_out), OPTIONAL(shared_w_in),
           OPTIONAL(shared_w_out), OPTIONAL(shared_gate), w_in_scales, w_out_scales,
           OPTIONAL(shared_w_in_scales), OPTIONAL(shared_w_out_scales));

template <class AnyInputs, class AnyOptions>
Experts with_shared_format(const Device& device, const Experts& shared, const AnyInputs& in,
                           const AnyOptions& options) {
  const Tensor &in_scales = in.shared_w_in_scales, &out_scales = in.shared_w_out_scales;
  if (!in_scales.defined() && !out_scales.defined()) return shared;
  if (!in_scales.defined() || !out_scales.defined() || !in.shared_w_in.defined()) {
    refuse("a quantised shared expert needs the values and scales of both w_in and w_out");
  }
  return shared.quantized(device, in.x, format_of(options.shared_format),
                          options.shared_hidden_size, options.shared_intermediate_size, in_scales,
                          out_scales);
}

template <class AnyInputs, class AnyOptions>
Tensors run(const AnyInputs& in, const AnyOptions& options, const Tensor& given_ids) {
  const Device device("x", in.x, options.batch_invariant);
  const Layer plain = layer::layer_of(in, options);
  const Layer quantized{
      plain.scoring,
      plain.routing,
      plain.limits,
      with_format_of(device, plain.experts, in, options),
      {with_shared_format(device, plain.shared.matrices, in, options), in.shared_gate}};
  return quantized.run(device, in.x, {in.selection_bias, in.mask, given_ids}, options.only_y);
}

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  return run(in, options, kAbsent);
}

using layer::infer_dtypes, layer::infer_shapes;

MOE_OP(quantized_layer, y, logits, weights, expert_ids);

MOE_GRAD_INPUTS(x, router_weight, GRAD(y), GRAD(logits), GRAD(weights));

constexpr auto backward = refuse_gradient;

MOE_GRAD_OP(quantized_layer, x, router_weight);

}  // namespace paddle_moe::quantized_layer

// The same three for given_ids [..., K]. An op's inputs cannot change, so these are ops of their
// own.
namespace paddle_moe::given_layer {

MOE_INPUTS(x, router_weight, w_in, w_out, OPTIONAL(router_bias), OPTIONAL(selection_bias),
           OPTIONAL(mask), OPTIONAL(b_in), OPTIONAL(b_out), OPTIONAL(shared_w_in),
           OPTIONAL(shared_w_out), OPTIONAL(shared_gate), given_ids);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  return layer::run(in, options, in.given_ids);
}

using layer::infer_dtypes, layer::infer_shapes;

MOE_OP(given_layer, y, logits, weights, expert_ids);

}  // namespace paddle_moe::given_layer

namespace paddle_moe::trainable_given_layer {

MOE_INPUTS(x, router_weight, w_in, w_out, router_bias, OPTIONAL(selection_bias), OPTIONAL(mask),
           b_in, b_out, shared_w_in, shared_w_out, shared_gate, given_ids);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  return trainable_layer::run(in, options, in.given_ids);
}

using trainable_layer::backward, trainable_layer::GradInputs, trainable_layer::infer_dtypes,
    trainable_layer::infer_shapes;

MOE_OP(trainable_given_layer, y, logits, weights, expert_ids, z, shared_z);
MOE_GRAD_OP(trainable_given_layer, x, router_weight, w_in, w_out, router_bias, b_in, b_out,
            shared_w_in, shared_w_out, shared_gate);

}  // namespace paddle_moe::trainable_given_layer

namespace paddle_moe::quantized_given_layer {

MOE_INPUTS(x, router_weight, w_in, w_out, OPTIONAL(router_bias), OPTIONAL(selection_bias),
           OPTIONAL(mask), OPTIONAL(b_in), OPTIONAL(b_out), OPTIONAL(shared_w_in),
           OPTIONAL(shared_w_out), OPTIONAL(shared_gate), w_in_scales, w_out_scales,
           OPTIONAL(shared_w_in_scales), OPTIONAL(shared_w_out_scales), given_ids);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  return quantized_layer::run(in, options, in.given_ids);
}

using quantized_layer::backward, quantized_layer::GradInputs, quantized_layer::infer_dtypes,
    quantized_layer::infer_shapes;

MOE_OP(quantized_given_layer, y, logits, weights, expert_ids);
MOE_GRAD_OP(quantized_given_layer, x, router_weight);

}  // namespace paddle_moe::quantized_given_layer

// The trainable variant that takes all of the above and adapters, and can write to main_grad. Its
// last output is x · lora_in_a.
namespace paddle_moe::extended_layer {

MOE_INPUTS(x, router_weight, w_in, w_out, router_bias, OPTIONAL(selection_bias), OPTIONAL(mask),
           b_in, b_out, shared_w_in, shared_w_out, shared_gate, OPTIONAL(given_ids), w_in_scales,
           w_out_scales, shared_w_in_scales, shared_w_out_scales, lora_in_a, lora_in_b, lora_out_a,
           lora_out_b);

template <class AnyInputs>
Layer layer_of(const Device& device, const AnyInputs& in, const Options& options) {
  const Layer plain = layer::layer_of(in, options);
  return {plain.scoring,
          plain.routing,
          plain.limits,
          extended_experts_of(device, in, options),
          {quantized_layer::with_shared_format(device, plain.shared.matrices, in, options),
           in.shared_gate}};
}

// A call that saves nothing for the routed experts may take decode, which saves nothing at all.
bool saves_shared_rows(const Layer& layer, const Options& options) {
  return saves_rows(layer.experts, options) && saves_rows(layer.shared.matrices, options);
}

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("x", in.x, options.batch_invariant);
  const Layer layer = layer_of(device, in, options);
  Tensor z, shared_z, projected;
  ToSave saved = saves_rows(layer.experts, options) ? ToSave{&z, &projected} : ToSave{};
  if (saves_shared_rows(layer, options)) saved.shared = &shared_z;
  Tensors outputs =
      layer.run(device, in.x, {in.selection_bias, in.mask, in.given_ids}, /*only_y=*/false, saved);
  for (const Tensor* rows : {&z, &shared_z, &projected})
    outputs.push_back(or_one_row(device, *rows, in.x, kAbsent));
  return outputs;
}

constexpr auto infer_shapes = [](const auto& in, const auto& options) {
  Shapes shapes = layer::infer_shapes(in, options);
  shapes.insert(shapes.end(), 3, kSavedShape);
  return shapes;
};

constexpr auto infer_dtypes = [](const auto& in) {
  DataTypes dtypes = layer::infer_dtypes(in);
  dtypes.insert(dtypes.end(), 3, in.x);
  return dtypes;
};

MOE_OP(extended_layer, y, logits, weights, expert_ids, z, shared_z, projected);

MOE_GRAD_INPUTS(x, router_weight, w_in, w_out, router_bias, b_in, b_out, shared_w_in, shared_w_out,
                shared_gate, w_in_scales, w_out_scales, shared_w_in_scales, shared_w_out_scales,
                lora_in_a, lora_in_b, lora_out_a, lora_out_b, logits, weights, expert_ids, z,
                shared_z, projected, GRAD(y), GRAD(logits));

Tensors backward(const GradInputs<Tensor>& in, const Options& options,
                 const Inputs<Request>& wants) {
  const Device device("x", in.x);
  const Layer layer = layer_of(device, in, options);
  const SavedByLayer saved{in.logits,
                           {in.weights, in.expert_ids},
                           saves_rows(layer.experts, options) ? Saved{in.z, in.projected} : Saved{},
                           saves_shared_rows(layer, options) ? in.shared_z : kAbsent};
  const LayerGradients d =
      layer_gradients(device, layer, in.x, saved, in.d_y, in.d_logits,
                      trainable_layer::wanted_of_layer(wants, wanted_with_adapters(wants, false)));
  Tensors gradients = trainable_layer::in_order(d);
  const ExpertGradients& routed = d.routed;
  gradients.insert(gradients.end(),
                   {routed.lora_in.a, routed.lora_in.b, routed.lora_out.a, routed.lora_out.b});
  return gradients;
}

constexpr NameList kMatrices{
    "router_weight, w_in, w_out, shared_w_in, shared_w_out, shared_gate, lora_in_a, lora_in_b, "
    "lora_out_a, lora_out_b"};

MOE_GRAD_OP_WITH_MAIN_GRAD(extended_layer, x, router_weight, w_in, w_out, router_bias, b_in, b_out,
                           shared_w_in, shared_w_out, shared_gate, lora_in_a, lora_in_b, lora_out_a,
                           lora_out_b);

}  // namespace paddle_moe::extended_layer
