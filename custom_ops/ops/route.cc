// logits [..., E], selection_bias [E], mask [...]
// → weights float32 and expert_ids int32 [..., K]. Options: see route_options().
#include "ops/support/routing_grad.h"

namespace paddle_moe::route {

std::vector<Tensor> forward(const Tensor& logits, const OptionalTensor& selection_bias,
                            const OptionalTensor& mask, const IntOptions& ints,
                            const FloatOptions& reals) {
  const Device device("logits", logits);
  const Selection selection{route_options(ints, reals), selection_bias, mask};
  const Choices choices = selection.check_and_run(device, logits);
  return {choices.weights, choices.expert_ids};
}

std::vector<Tensor> backward(const Tensor& logits, const Tensor& expert_ids, const Tensor& dweights,
                             const IntOptions& ints, const FloatOptions& reals) {
  return {selection_gradient(logits, expert_ids, dweights, route_options(ints, reals))};
}

std::vector<Shape> infer_shapes(const Shape& logits, const OptionalShape&, const OptionalShape&,
                                const IntOptions& ints, const FloatOptions& reals) {
  const Shape choices = with_last(logits, route_options(ints, reals).top_k);
  return {choices, choices};
}

std::vector<DataType> infer_dtypes(const DataType&, const OptionalDataType&,
                                   const OptionalDataType&) {
  return {DataType::FLOAT32, DataType::INT32};
}

}  // namespace paddle_moe::route

PADDLE_MOE_OP(route)
    .Inputs({"logits", paddle::Optional("selection_bias"), paddle::Optional("mask")})
    .Outputs({"weights", "expert_ids"});
PADDLE_MOE_GRAD_OP(route)
    .Inputs({"logits", "expert_ids", paddle::Grad("weights")})
    .Outputs({paddle::Grad("logits")});
