// The step "select" for expert choice.
#pragma once

#include "kernels/routing/expert_choice.h"
#include "ops/support/routing.h"

namespace paddle_moe {

// Checks gate [B,S,E] and mask [B,S], and returns the kernel's inputs.
inline ExpertChoiceParams expert_choice_of(const Device& device, const Tensor& gate,
                                           const OptionalTensor& mask) {
  device.check_here("gate", gate);
  check_floats("gate", gate);
  const auto [tokens, experts] = check_rank("gate", gate, 3, "[B, S, E]");
  const Shape shape = gate.shape();
  check_range("the number of experts", experts, 1, kMaxExperts);
  check_pairs(std::max<int64_t>({tokens, shape[0], shape[1]}), experts);
  check_mask(device, mask, tokens);
  if (mask) check_shape("mask", *mask, {shape[0], shape[1]}, "[B, S]");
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
  choice.probabilities = static_cast<float*>(address(probabilities));
  const auto scratch = device.provide_scratch(&choice);
  device.launch(choice);
  return probabilities;
}

}  // namespace paddle_moe
