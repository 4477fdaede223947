// The step "select" for expert choice, where each expert picks its tokens.
#pragma once

#include "kernels/routing/expert_choice.h"
#include "moe/routing_grad.h"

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

// The selection in the form of token choice: each token has E choices, and one that no expert took
// has no expert id.
struct ExpertChoices {
  Choices choices;
  RowLimits limits;

  ExpertChoices(const Device& device, ExpertChoiceParams choice) {
    choices.expert_ids =
        device.empty({choice.sequences, choice.length, choice.experts}, DataType::INT32);
    choice.expert_ids = int32s(choices.expert_ids);
    choices.weights = choose_tokens(device, choice);
    limits.most_rows = choice.sequences * choice.experts * choice.capacity;
  }
};

}  // namespace paddle_moe
