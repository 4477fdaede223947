// x [B,S,H], gate [B,S,E], weights and biases as in fused_experts, mask [B,S] → y like x.
// It is fused_experts with E choices a token, of which those not taken have no expert.
// int options:   activation, residual, capacity (negative: from the factor)
// float options: capacity factor, for a capacity of ⌈factor · S / E⌉ (0: S / 16, rounded down)
#include "ops/support/expert_choice.h"

#include "ops/support/experts_grad.h"

namespace paddle_moe::expert_choice {

int capacity(int length, int experts, const IntOptions& ints, const FloatOptions& reals) {
  if (const int given = option(ints, 2, -1); given >= 0) return lesser(given, length);
  const double factor = option(reals, 0, 0.f);
  return factor > 0 ? capacity_of(factor, length, experts) : length / 16;
}

ExpertChoiceParams checked_choice(const Device& device, const Tensor& gate,
                                  const OptionalTensor& mask, const IntOptions& ints,
                                  const FloatOptions& reals) {
  ExpertChoiceParams choice = expert_choice_of(device, gate, mask);
  choice.capacity = capacity(choice.length, choice.experts, ints, reals);
  return choice;
}

// The selection as the choices of fused_experts.
struct Routing {
  Choices choices;
  RowLimits limits;

  Routing(const Device& device, ExpertChoiceParams choice) {
    choices.expert_ids =
        device.empty({choice.sequences, choice.length, choice.experts}, DataType::INT32);
    choice.expert_ids = int32s(choices.expert_ids);
    choices.weights = choose_tokens(device, choice);
    limits.most_rows = choice.sequences * choice.experts * choice.capacity;
  }
};

Tensor run(const Tensor& x, const Tensor& gate, const Tensor& w_in, const Tensor& w_out,
           const OptionalTensor& b_in, const OptionalTensor& b_out, const OptionalTensor& mask,
           const IntOptions& ints, const FloatOptions& reals, Tensor* kept) {
  const Device device("x", x);
  check_floats("x", x);
  check_rank("x", x, 3, "[B, S, H]");
  const FeedForward experts{w_in, w_out, b_in, b_out, activation_option(ints, 0, reals, 1)};
  check_shape("gate", gate, with_last(x.shape(), experts.check_stacked(device, x)), "[B, S, E]");
  const ExpertChoiceParams choice = checked_choice(device, gate, mask, ints, reals);
  const Addend residual{option(ints, 1, 0) ? x : Tensor()};
  if (choice.capacity == 0) return combine(device, x, {}, residual);
  const Routing routing(device, choice);
  return run_experts(device, x, routing.choices, experts, routing.limits, residual, kept);
}

std::vector<Tensor> forward(const Tensor& x, const Tensor& gate, const Tensor& w_in,
                            const Tensor& w_out, const OptionalTensor& b_in,
                            const OptionalTensor& b_out, const OptionalTensor& mask,
                            const IntOptions& ints, const FloatOptions& reals) {
  return {run(x, gate, w_in, w_out, b_in, b_out, mask, ints, reals, nullptr)};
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

namespace paddle_moe::trainable_expert_choice {

enum Input { kX, kGate, kWIn, kWOut, kBIn, kBOut, kMask };

std::vector<Tensor> forward(const Tensor& x, const Tensor& gate, const Tensor& w_in,
                            const Tensor& w_out, const Tensor& b_in, const Tensor& b_out,
                            const Tensor& mask, const IntOptions& ints, const FloatOptions& reals) {
  const Training training(ints);
  Tensor z;
  const Tensor y = expert_choice::run(x, gate, w_in, w_out, training.given(kBIn, b_in),
                                      training.given(kBOut, b_out), training.given(kMask, mask),
                                      training.own, reals, training.keep_in(&z));
  return {y, or_one_row(z, x, w_in)};
}

// It selects again, rather than keep two tensors as large as the gate.
std::vector<Tensor> backward(const Tensor& x, const Tensor& gate, const Tensor& w_in,
                             const Tensor& w_out, const Tensor& b_in, const Tensor& b_out,
                             const Tensor& mask, const Tensor& z, const Tensor& dy,
                             const IntOptions& ints, const FloatOptions& reals) {
  const Training training(ints);
  const Device device("x", x);
  check_gradient(device, dy, x.shape(), x.dtype());
  const expert_choice::Routing routing(
      device, expert_choice::checked_choice(device, gate, training.given(kMask, mask), training.own,
                                            reals));
  const TrainableExperts experts(training, kWIn, w_in, w_out, b_in, b_out);
  RoutedBackward routed(device, x, dy, routing.choices, experts.matrices(reals), training.kept(z),
                        routing.limits, experts.wanted(training.wants(kX), training.wants(kGate)));
  routed.finish(option(training.own, 1, 0) ? dy : Tensor());
  const ExpertGradients& d = routed.grads;
  const Tensor dgate = training.wants(kGate)
                           ? logits_gradient(device, gate, routing.choices.expert_ids, d.weights,
                                             kPlainSoftmax, gate.dtype())
                           : Tensor();
  return experts.results(device, d, x, {dgate, gate});
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape&, const Shape& w_in, const Shape&,
                                const Shape&, const Shape&, const Shape&) {
  return {x, kept_shape(w_in)};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&,
                                   const DataType&, const DataType&, const DataType&,
                                   const DataType&) {
  return {x, x};
}

}  // namespace paddle_moe::trainable_expert_choice

PADDLE_MOE_OP(expert_choice)
    .Inputs({"x", "gate", "w_in", "w_out", paddle::Optional("b_in"), paddle::Optional("b_out"),
             paddle::Optional("mask")})
    .Outputs({"y"});
PADDLE_MOE_OP(trainable_expert_choice)
    .Inputs({"x", "gate", "w_in", "w_out", "b_in", "b_out", "mask"})
    .Outputs({"y", "z"});
PADDLE_MOE_GRAD_OP(trainable_expert_choice)
    .Inputs({"x", "gate", "w_in", "w_out", "b_in", "b_out", "mask", "z", paddle::Grad("y")})
    .Outputs(paddle_moe::gradients_of({"x", "gate", "w_in", "w_out", "b_in", "b_out"}));
