// Expert choice, where each expert picks its tokens: the step "select", and the whole layer.
#pragma once

#include "kernels/routing/expert_choice.h"
#include "moe/experts_grad.h"

namespace paddle_moe {

// Checks gate [B,S,E] and mask [B,S], and returns the kernel's inputs.
inline ExpertChoiceParams expert_choice_of(const Device& device, const Tensor& gate,
                                           const Tensor& mask) {
  device.check_here("gate", gate);
  check_floats("gate", gate);
  const auto [tokens, experts] = check_rank("gate", gate, 3, "[B, S, E]");
  const Shape shape = gate.shape();
  check_range("the number of experts", experts, 1, kMaxExperts);
  check_pairs(std::max<int64_t>({tokens, shape[0], shape[1]}), experts);
  check_mask(device, mask, tokens);
  if (mask.defined()) check_shape("mask", mask, {shape[0], shape[1]}, "[B, S]");
  ExpertChoiceParams choice{floats(gate), mask_data(mask)};
  choice.sequences = shape[0];
  choice.length = shape[1];
  choice.experts = experts;
  return choice;
}

// Runs the selection, whose outputs the caller has set, and returns the probabilities.
inline Tensor choose_tokens(const Device& device, ExpertChoiceParams choice) {
  const Tensor probabilities =
      device.empty({choice.sequences, choice.length, choice.experts}, DataType::FLOAT32);
  if (probabilities.numel() == 0 && !choice.weights) return probabilities;
  choice.probabilities = float32s(probabilities);
  const auto scratch = device.provide_scratch(&choice);
  device.launch(choice);
  return probabilities;
}

// Returns weights and token ids, both [B,E,capacity].
inline Tensors chosen_tokens(const Device& device, ExpertChoiceParams choice) {
  check_range("capacity", choice.capacity, 0,
              INT32_MAX / std::max(1, choice.sequences * choice.experts));
  const Shape shape{choice.sequences, choice.experts, choice.capacity};
  const Tensor weights = device.empty(shape, DataType::FLOAT32),
               token_ids = device.empty(shape, DataType::INT32);
  choice.weights = float32s(weights);
  choice.token_ids = int32s(token_ids);
  if (weights.numel() > 0) choose_tokens(device, choice);
  return {weights, token_ids};
}

// The gate's gradient for chosen_tokens(). It selects again, to find each weight's token.
inline Tensor chosen_tokens_gradient(const Device& device, const Tensor& gate,
                                     ExpertChoiceParams choice, const Tensor& dweights) {
  check_gradient(device, dweights, {choice.sequences, choice.experts, choice.capacity},
                 DataType::FLOAT32);
  const Tensor expert_ids = device.empty(gate.shape(), DataType::INT32),
               dprobabilities = device.empty(gate.shape(), DataType::FLOAT32);
  choice.expert_ids = int32s(expert_ids);
  choice.dweights = float32s(dweights);
  choice.dprobabilities = float32s(dprobabilities);
  choose_tokens(device, choice);
  return logits_gradient(device, gate, expert_ids, dprobabilities, kPlainSoftmax, gate.dtype());
}

// The whole layer. It runs as token choice does: each token has E choices, and a choice that its
// expert did not take has no expert id.
struct ExpertChoice {
  const Tensor &gate, &mask;
  Experts experts;
  int capacity;           // if negative, the factor decides
  float capacity_factor;  // if 0, the capacity is S / 16
  bool residual;

  Tensor check_and_run(const Device& device, const Tensor& x,
                       Tensor* pre_activation = nullptr) const {
    check_floats("x", x);
    check_rank("x", x, 3, "[B, S, H]");
    check_shape("gate", gate, with_last(x.shape(), experts.check_stacked(device, x)), "[B, S, E]");
    const ExpertChoiceParams choice = checked_choice(device);
    const Addend addend{residual ? x : kAbsent};
    if (choice.capacity == 0) return combine(device, x, {}, addend);
    return run_routed(device, {x}, select(device, choice), experts, limits(choice), addend,
                      {pre_activation});
  }

  // Here `weights` means the gate. It selects again, instead of saving two tensors of the gate's
  // size.
  ExpertGradients gradients(const Device& device, const Tensor& x, const Tensor& dy,
                            const Tensor& pre_activation, const Wanted& wants) const {
    check_gradient(device, dy, x.shape(), x.dtype());
    const ExpertChoiceParams choice = checked_choice(device);
    const Choices choices = select(device, choice);
    RoutedBackward routed(device, x, dy, choices, experts, {pre_activation}, limits(choice), wants);
    routed.finish(residual ? dy : kAbsent);
    ExpertGradients d = routed.grads;
    if (wants.weights)
      d.weights =
          logits_gradient(device, gate, choices.expert_ids, d.weights, kPlainSoftmax, gate.dtype());
    return d;
  }

 private:
  ExpertChoiceParams checked_choice(const Device& device) const {
    ExpertChoiceParams choice = expert_choice_of(device, gate, mask);
    if (capacity >= 0) {
      choice.capacity = lesser(capacity, choice.length);
    } else if (capacity_factor > 0) {
      choice.capacity = capacity_of(capacity_factor, choice.length, choice.experts);
    } else {
      choice.capacity = choice.length / 16;
    }
    return choice;
  }

  static Choices select(const Device& device, ExpertChoiceParams choice) {
    const Tensor expert_ids =
        device.empty({choice.sequences, choice.length, choice.experts}, DataType::INT32);
    choice.expert_ids = int32s(expert_ids);
    return {choose_tokens(device, choice), expert_ids};
  }

  static RowLimits limits(const ExpertChoiceParams& choice) {
    return {/*capacity_factor=*/0, choice.sequences * choice.experts * choice.capacity};
  }
};

}  // namespace paddle_moe
