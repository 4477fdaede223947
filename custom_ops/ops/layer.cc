// The whole token-choice layer: router_gemm, route, fused_experts and shared_expert in one call.
// x [..., H] → y like x, logits float32 [..., E], weights float32 and expert_ids int32 [..., K].
// Options: see support/layer.h.
#include "ops/support/layer.h"

namespace paddle_moe::layer {

std::vector<Tensor> forward(const Tensor& x, const Tensor& router_weight, const Tensor& w_in,
                            const Tensor& w_out, const OptionalTensor& router_bias,
                            const OptionalTensor& selection_bias, const OptionalTensor& mask,
                            const OptionalTensor& b_in, const OptionalTensor& b_out,
                            const OptionalTensor& shared_w_in, const OptionalTensor& shared_w_out,
                            const OptionalTensor& shared_gate, const IntOptions& ints,
                            const FloatOptions& reals) {
  const Layer layer{router_weight, w_in,         w_out,       router_bias, b_in, b_out,
                    shared_w_in,   shared_w_out, shared_gate, ints,        reals};
  return layer.run(x, selection_bias, mask, nullptr, nullptr);
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape& router_weight, const Shape&,
                                const Shape&, const OptionalShape&, const OptionalShape&,
                                const OptionalShape&, const OptionalShape&, const OptionalShape&,
                                const OptionalShape&, const OptionalShape&, const OptionalShape&,
                                const IntOptions& ints, const FloatOptions& reals) {
  return Layer::shapes(x, router_weight, ints, reals);
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&,
                                   const DataType&, const OptionalDataType&,
                                   const OptionalDataType&, const OptionalDataType&,
                                   const OptionalDataType&, const OptionalDataType&,
                                   const OptionalDataType&, const OptionalDataType&,
                                   const OptionalDataType&) {
  return Layer::dtypes(x);
}

}  // namespace paddle_moe::layer

PADDLE_MOE_OP(layer)
    .Inputs({"x", "router_weight", "w_in", "w_out", paddle::Optional("router_bias"),
             paddle::Optional("selection_bias"), paddle::Optional("mask"), paddle::Optional("b_in"),
             paddle::Optional("b_out"), paddle::Optional("shared_w_in"),
             paddle::Optional("shared_w_out"), paddle::Optional("shared_gate")})
    .Outputs({"y", "logits", "weights", "expert_ids"});
