// gate [B,S,E], mask [B,S] → weights float32 and token_ids int32, both [B,E,capacity].
// int options: capacity
#include "ops/support/expert_choice.h"
#include "ops/support/routing_grad.h"

namespace paddle_moe::expert_choice_route {

std::vector<Tensor> forward(const Tensor& gate, const OptionalTensor& mask, const IntOptions& ints,
                            const FloatOptions&) {
  const Device device("gate", gate);
  ExpertChoiceParams choice = expert_choice_of(device, gate, mask);
  choice.capacity = option(ints, 0, 0);
  check_range("capacity", choice.capacity, 0,
              INT32_MAX / std::max(1, choice.sequences * choice.experts));
  const Shape shape{choice.sequences, choice.experts, choice.capacity};
  const Tensor weights = device.empty(shape, DataType::FLOAT32),
               token_ids = device.empty(shape, DataType::INT32);
  choice.weights = static_cast<float*>(address(weights));
  choice.token_ids = int32s(token_ids);
  if (weights.numel() > 0) choose_tokens(device, choice);
  return {weights, token_ids};
}

std::vector<Shape> infer_shapes(const Shape& gate, const OptionalShape&, const IntOptions& ints,
                                const FloatOptions&) {
  const Shape shape{axis(gate, 0), axis(gate, 2), option(ints, 0, 0)};
  return {shape, shape};
}

std::vector<DataType> infer_dtypes(const DataType&, const OptionalDataType&) {
  return {DataType::FLOAT32, DataType::INT32};
}

}  // namespace paddle_moe::expert_choice_route

namespace paddle_moe::trainable_expert_choice_route {

enum Input { kGate, kMask };

std::vector<Tensor> forward(const Tensor& gate, const Tensor& mask, const IntOptions& ints,
                            const FloatOptions& reals) {
  const Training training(ints);
  return expert_choice_route::forward(gate, training.given(kMask, mask), training.own, reals);
}

// Selecting again finds each weight's token.
std::vector<Tensor> backward(const Tensor& gate, const Tensor& mask, const Tensor& dweights,
                             const IntOptions& ints, const FloatOptions&) {
  const Training training(ints);
  const Device device("gate", gate);
  ExpertChoiceParams choice = expert_choice_of(device, gate, training.given(kMask, mask));
  choice.capacity = option(training.own, 0, 0);
  check_gradient(device, dweights, {choice.sequences, choice.experts, choice.capacity},
                 DataType::FLOAT32);
  const Tensor expert_ids = device.empty(gate.shape(), DataType::INT32),
               dprobabilities = device.empty(gate.shape(), DataType::FLOAT32);
  choice.expert_ids = int32s(expert_ids);
  choice.dweights = static_cast<const float*>(address(dweights));
  choice.dprobabilities = static_cast<float*>(address(dprobabilities));
  choose_tokens(device, choice);
  return {logits_gradient(device, gate, expert_ids, dprobabilities, kPlainSoftmax, gate.dtype())};
}

std::vector<Shape> infer_shapes(const Shape& gate, const Shape&, const IntOptions& ints,
                                const FloatOptions& reals) {
  return expert_choice_route::infer_shapes(gate, {}, Training(ints).own, reals);
}

std::vector<DataType> infer_dtypes(const DataType& gate, const DataType&) {
  return expert_choice_route::infer_dtypes(gate, {});
}

}  // namespace paddle_moe::trainable_expert_choice_route

PADDLE_MOE_OP(expert_choice_route)
    .Inputs({"gate", paddle::Optional("mask")})
    .Outputs({"weights", "token_ids"});
PADDLE_MOE_OP(trainable_expert_choice_route)
    .Inputs({"gate", "mask"})
    .Outputs({"weights", "token_ids"});
PADDLE_MOE_GRAD_OP(trainable_expert_choice_route)
    .Inputs({"gate", "mask", paddle::Grad("weights")})
    .Outputs({paddle::Grad("gate")});
