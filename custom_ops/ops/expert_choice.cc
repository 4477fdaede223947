// x [B,S,H], gate [B,S,E], weights and biases as in fused_experts, mask [B,S] → y like x.
// It is fused_experts with E choices a token, of which those not taken have no expert.
// int options:   activation, residual, capacity (negative: from the factor)
// float options: capacity factor, for a capacity of ⌈factor · S / E⌉ (0: S / 16, rounded down)
#include "ops/support/expert_choice.h"

#include "ops/support/experts.h"
#include "ops/support/register.h"

namespace paddle_moe::expert_choice {

int capacity(int length, int experts, const IntOptions& ints, const FloatOptions& reals) {
  if (const int given = option(ints, 2, -1); given >= 0) return lesser(given, length);
  const double factor = option(reals, 0, 0.f);
  if (!(factor > 0)) return length / 16;
  // The factor was rounded to float32, which must not turn 1.1 · 100 / 10 into 12.
  return lesser<double>(std::ceil(factor * length / experts * (1 - 0x1p-23)), length);
}

std::vector<Tensor> forward(const Tensor& x, const Tensor& gate, const Tensor& w_in,
                            const Tensor& w_out, const OptionalTensor& b_in,
                            const OptionalTensor& b_out, const OptionalTensor& mask,
                            const IntOptions& ints, const FloatOptions& reals) {
  const Device device("x", x);
  check_floats("x", x);
  check_rank("x", x, 3, "[B, S, H]");
  const FeedForward experts{w_in, w_out, b_in, b_out, activation_option(ints, 0)};
  check_shape("gate", gate, with_last(x.shape(), experts.check_stacked(device, x)), "[B, S, E]");
  ExpertChoiceParams choice = expert_choice_of(device, gate, mask);
  choice.capacity = capacity(choice.length, choice.experts, ints, reals);
  const Addend residual{option(ints, 1, 0) ? x : Tensor()};
  if (x.numel() == 0 || choice.capacity == 0) return {combine(device, x, {}, residual)};

  const Tensor expert_ids = device.empty(gate.shape(), DataType::INT32);
  choice.expert_ids = int32s(expert_ids);
  const Choices choices{choose_tokens(device, choice), expert_ids};
  return {run_experts(device, x, choices, experts, residual,
                      choice.sequences * choice.experts * choice.capacity)};
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape&, const Shape&, const Shape&,
                                const OptionalShape&, const OptionalShape&, const OptionalShape&) {
  return {x};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&,
                                   const DataType&, const OptionalDataType&,
                                   const OptionalDataType&, const OptionalDataType&) {
  return {x};
}

}  // namespace paddle_moe::expert_choice

PADDLE_MOE_OP(expert_choice)
    .Inputs({"x", "gate", "w_in", "w_out", paddle::Optional("b_in"), paddle::Optional("b_out"),
             paddle::Optional("mask")})
    .Outputs({"y"});
