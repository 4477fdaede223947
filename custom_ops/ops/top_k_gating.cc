// logits [T,E], mask [T] → expert_counts int32 [E]; scores float32, assignments and offsets int32
// [T,K]. Options: see route_options().
#include "ops/support/routing_grad.h"

namespace paddle_moe::top_k_gating {

std::vector<Tensor> forward(const Tensor& logits, const OptionalTensor& mask,
                            const IntOptions& ints, const FloatOptions& reals) {
  const Device device("logits", logits);
  const Choices choices =
      Selection{route_options(ints, reals), {}, mask}.check_and_run(device, logits);
  PlanParams plan = plan_of(choices.expert_ids, logits.shape().back());
  const Tensor counts = device.empty({plan.experts}, DataType::INT32);
  const Tensor offsets = device.empty(choices.expert_ids.shape(), DataType::INT32);
  const Tensor storage = allocate(device, {{&plan.scratch, plan.scratch_size()}});
  plan.counts = int32s(counts);
  plan.positions = int32s(offsets);
  plan.within_expert = true;
  device.launch(plan);
  return {counts, choices.weights, choices.expert_ids, offsets};
}

std::vector<Tensor> backward(const Tensor& logits, const Tensor& assignments, const Tensor& dscores,
                             const IntOptions& ints, const FloatOptions& reals) {
  return {selection_gradient(logits, assignments, dscores, route_options(ints, reals))};
}

std::vector<Shape> infer_shapes(const Shape& logits, const OptionalShape&, const IntOptions& ints,
                                const FloatOptions& reals) {
  const Shape pairs = with_last(logits, route_options(ints, reals).top_k);
  return {{axis(logits, logits.size() - 1)}, pairs, pairs, pairs};
}

std::vector<DataType> infer_dtypes(const DataType&, const OptionalDataType&) {
  return {DataType::INT32, DataType::FLOAT32, DataType::INT32, DataType::INT32};
}

}  // namespace paddle_moe::top_k_gating

PADDLE_MOE_OP(top_k_gating)
    .Inputs({"logits", paddle::Optional("mask")})
    .Outputs({"expert_counts", "scores", "assignments", "offsets"});
PADDLE_MOE_GRAD_OP(top_k_gating)
    .Inputs({"logits", "assignments", paddle::Grad("scores")})
    .Outputs({paddle::Grad("logits")});
