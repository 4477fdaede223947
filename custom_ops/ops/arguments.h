// Turns the inputs and options that several ops share into the types of moe/. The templates take
// any op's Inputs and Options, since a name has one meaning in every op.
#pragma once

#include "binding/main_grad.h"
#include "moe/experts_grad.h"
#include "ops/options.h"

namespace paddle_moe {

inline DataType dtype_of(int code) {
  constexpr DataType kDtypes[] = {DataType::FLOAT32, DataType::FLOAT16, DataType::BFLOAT16};
  check_range("the dtype's code", code, 0, 2);
  return kDtypes[code];
}

inline Format format_of(int code) {
  check_range("the format's code", code, 1, kFormatCount - 1);
  return static_cast<Format>(code);
}

inline Activation activation_of(int code, float alpha, float limit) {
  check_range("the activation's code", code, 0, kActivationCount - 1);
  Activation activation{code};
  if (alpha != 0) activation.alpha = alpha;
  if (limit != 0) activation.limit = limit;
  return activation;
}

template <class Options>
Activation activation_of(const Options& options) {
  return activation_of(options.activation, options.activation_alpha, options.activation_limit);
}

inline ScoreFunction score_function_of(int code) {
  check_range("the scoring's code", code, 0, static_cast<int>(ScoreFunction::kSqrtSoftplus));
  return static_cast<ScoreFunction>(code);
}

template <class Options>
RouteOptions routing_of(const Options& options) {
  return {options.top_k,
          score_function_of(options.scoring),
          options.renormalize != 0,
          options.num_groups,
          options.top_groups,
          options.group_score == 0,
          options.scale};
}

template <class Options>
RowLimits limits_of(const Options& options) {
  return {options.capacity_factor, options.most_pairs > 0 ? options.most_pairs : INT32_MAX,
          options.expert_capacity};
}

template <class Inputs, class Options>
Experts experts_of(const Inputs& in, const Options& options) {
  return {{in.w_in, in.b_in}, {in.w_out, in.b_out}, activation_of(options)};
}

// The same for experts that tokens choose.
template <class Inputs, class Options>
Experts routed_experts_of(const Inputs& in, const Options& options) {
  Experts experts = experts_of(in, options);
  experts.weight_on_input = options.weight_on_input;
  return experts;
}

template <class Inputs, class Options>
Experts with_format_of(const Device& device, const Experts& experts, const Inputs& in,
                       const Options& options) {
  return experts.quantized(device, in.x, format_of(options.format), options.hidden_size,
                           options.intermediate_size, in.w_in_scales, in.w_out_scales);
}

// An extended op's matrices are quantised if they have scales.
template <class Inputs, class Options>
Experts with_any_format(const Device& device, const Experts& experts, const Inputs& in,
                        const Options& options) {
  if (in.w_in_scales.defined() != in.w_out_scales.defined())
    refuse("quantised experts need the scales of both w_in and w_out");
  return in.w_in_scales.defined() ? with_format_of(device, experts, in, options) : experts;
}

template <class Inputs, class Options>
Experts extended_experts_of(const Device& device, const Inputs& in, const Options& options) {
  Experts experts = with_any_format(device, routed_experts_of(in, options), in, options);
  experts.w_in.adapter = {in.lora_in_a, in.lora_in_b, options.lora_scale};
  experts.w_out.adapter = {in.lora_out_a, in.lora_out_b, options.lora_scale};
  return experts;
}

template <class Options>
QuantizedShapes weight_shapes(const Options& options) {
  const int halves = options.gated ? 2 : 1;
  if (options.outputs % halves != 0)
    refuse("a gated weight must have an even last size, got ", options.outputs);
  return {format_of(options.format),
          options.experts,
          {options.inputs, options.outputs / halves, halves}};
}

// The inference of shapes, and of dtypes, for an op whose only output is like x.
constexpr auto like_x = [](const auto& in) {
  return std::vector<std::decay_t<decltype(in.x)>>(1, in.x);
};

// The backward of every quantised op. With no gradient op, Paddle would silently give no gradient.
constexpr auto refuse_gradient = [](const auto&, const auto&) -> Tensors {
  refuse("this call on quantised inputs has no gradient: detach its result, or give x unquantised ",
         "to a call in which it wants one");
};

// A trainable variant returns the pre-activation z as a further output, unless the backward is to
// compute it again.
template <class Options>
Tensor* to_save(Tensor* z, const Options& options) {
  return options.recompute ? nullptr : z;
}

template <class Options>
const Tensor& if_saved(const Tensor& z, const Options& options) {
  return options.recompute ? kAbsent : z;
}

// The quantised kernels save nothing, and only calls without adapters take them.
template <class Options>
bool saves_rows(const Experts& experts, const Options& options) {
  return !options.recompute && (!experts.w_in.is_quantized() || experts.has_adapters());
}

// The number of rows depends on the routing's size and on the options.
inline Shape pre_activation_shape(const Shape& w_in) { return {-1, last_axis(w_in)}; }

// An output must hold memory, so one row stands in for a pre-activation that was not saved.
inline Tensor or_one_row(const Device& device, const Tensor& z, const Tensor& x,
                         const Tensor& w_in) {
  if (z.defined() && z.numel() > 0) return z;
  return device.empty({1, w_in.defined() ? last_size(w_in) : 1}, x.dtype());
}

// An extended op's matrices may be in kernel order, so what it saves has a width of any size.
inline const Shape kSavedShape{-1, -1};

// The inference for a trainable variant whose outputs are y and z.
constexpr auto shapes_of_y_and_z = [](const auto& in) {
  return Shapes{in.x, pre_activation_shape(in.w_in)};
};
constexpr auto dtypes_of_y_and_z = [](const auto& in) { return DataTypes{in.x, in.x}; };

// `wants` is from wanted_gradients().
template <class Flags>
Wanted wanted_of_experts(const Flags& wants, bool routing_weights) {
  return {wants.x, routing_weights, wants.w_in, wants.w_out, wants.b_in, wants.b_out};
}

template <class Flags>
Wanted wanted_with_adapters(const Flags& wants, bool routing_weights) {
  Wanted wanted = wanted_of_experts(wants, routing_weights);
  wanted.lora_in = {wants.lora_in_a, wants.lora_in_b};
  wanted.lora_out = {wants.lora_out_a, wants.lora_out_b};
  return wanted;
}

}  // namespace paddle_moe
