// gate [B,S,E], mask [B,S] → weights float32 and token_ids int32, both [B,E,capacity].
// int options: capacity
#include "ops/support/expert_choice.h"
#include "ops/support/register.h"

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

PADDLE_MOE_OP(expert_choice_route)
    .Inputs({"gate", paddle::Optional("mask")})
    .Outputs({"weights", "token_ids"});
