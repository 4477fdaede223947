// layer.cc on quantised experts, whose values and scales are in kernel order. The shared expert is
// quantised if it has scales.
// int options:   format, H, I; the same for the shared expert; then layer's
// float options: layer's
#include "ops/support/layer.h"

namespace paddle_moe::quantized_layer {

IntOptions layer_options(const IntOptions& ints) { return options_from(ints, 6); }

std::vector<Tensor> forward(const Tensor& x, const Tensor& router_weight, const Tensor& w_in,
                            const Tensor& w_out, const OptionalTensor& router_bias,
                            const OptionalTensor& selection_bias, const OptionalTensor& mask,
                            const OptionalTensor& b_in, const OptionalTensor& b_out,
                            const OptionalTensor& shared_w_in, const OptionalTensor& shared_w_out,
                            const OptionalTensor& shared_gate, const Tensor& w_in_scales,
                            const Tensor& w_out_scales, const OptionalTensor& shared_w_in_scales,
                            const OptionalTensor& shared_w_out_scales, const IntOptions& ints,
                            const FloatOptions& reals) {
  const IntOptions own = layer_options(ints);
  Layer layer{router_weight, w_in,         w_out,       router_bias, b_in, b_out,
              shared_w_in,   shared_w_out, shared_gate, own,         reals};
  layer.quantization = quantization_options(ints, 0, w_in_scales, w_out_scales);
  if (shared_w_in_scales || shared_w_out_scales) {
    if (!shared_w_in_scales || !shared_w_out_scales || !shared_w_in) {
      refuse("a quantised shared expert needs the values and scales of both w_in and w_out");
    }
    layer.shared_quantization =
        quantization_options(ints, 3, *shared_w_in_scales, *shared_w_out_scales);
  }
  return layer.run(x, selection_bias, mask, nullptr, nullptr);
}

std::vector<Tensor> backward(const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                             const Tensor&, const IntOptions&, const FloatOptions&) {
  refuse_gradient();
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape& router_weight, const Shape&,
                                const Shape&, const OptionalShape&, const OptionalShape&,
                                const OptionalShape&, const OptionalShape&, const OptionalShape&,
                                const OptionalShape&, const OptionalShape&, const OptionalShape&,
                                const Shape&, const Shape&, const OptionalShape&,
                                const OptionalShape&, const IntOptions& ints,
                                const FloatOptions& reals) {
  return Layer::shapes(x, router_weight, layer_options(ints), reals);
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&,
                                   const DataType&, const OptionalDataType&,
                                   const OptionalDataType&, const OptionalDataType&,
                                   const OptionalDataType&, const OptionalDataType&,
                                   const OptionalDataType&, const OptionalDataType&,
                                   const OptionalDataType&, const DataType&, const DataType&,
                                   const OptionalDataType&, const OptionalDataType&) {
  return Layer::dtypes(x);
}

}  // namespace paddle_moe::quantized_layer

PADDLE_MOE_OP(quantized_layer)
    .Inputs({"x", "router_weight", "w_in", "w_out", paddle::Optional("router_bias"),
             paddle::Optional("selection_bias"), paddle::Optional("mask"), paddle::Optional("b_in"),
             paddle::Optional("b_out"), paddle::Optional("shared_w_in"),
             paddle::Optional("shared_w_out"), paddle::Optional("shared_gate"), "w_in_scales",
             "w_out_scales", paddle::Optional("shared_w_in_scales"),
             paddle::Optional("shared_w_out_scales")})
    .Outputs({"y", "logits", "weights", "expert_ids"});
PADDLE_MOE_GRAD_OP(quantized_layer)
    .Inputs({"x", "router_weight", paddle::Grad("y"), paddle::Grad("logits"),
             paddle::Grad("weights")})
    .Outputs(paddle_moe::gradients_of({"x", "router_weight"}));
