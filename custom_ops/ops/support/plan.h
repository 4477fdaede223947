// Tensors with an entry for each pair (token, choice), and the plan's arrays.
#pragma once

#include "kernels/routing/plan.h"
#include "kernels/routing/route.h"
#include "ops/support/device.h"

namespace paddle_moe {

inline void check_pairs(int64_t tokens, int64_t top_k) {
  if (tokens * top_k > INT32_MAX) {
    refuse("tokens × choices must be below 2^31, got ", tokens, " × ", top_k, ": split the batch");
  }
}

constexpr int kAnyTokens = -1;

// Checks integers [..., K], and returns T and K.
inline Matrix check_pair_integers(const Device& device, const char* name, const Tensor& tensor,
                                  int tokens, int most_choices = kMaxChoices) {
  device.check_here(name, tensor);
  check_integers(name, tensor);
  const Matrix pairs = check_matrix(name, tensor);
  if (tokens != kAnyTokens && pairs.rows != tokens) {
    refuse(name, " must have shape [T, K] with T = ", tokens, ", the number of tokens, got ",
           text(tensor.shape()));
  }
  if (pairs.width > most_choices) {
    refuse("K, the last axis of ", name, ", must be from 1 to ", most_choices, ", got ",
           pairs.width);
  }
  check_pairs(pairs.rows, pairs.width);
  return pairs;
}

inline void check_pair_weights(const Device& device, const char* name, const Tensor& tensor,
                               const Shape& shape) {
  device.check_here(name, tensor);
  check_floats(name, tensor);
  check_shape(name, tensor, shape, "[T, K]");
}

// A plan with its inputs set.
inline PlanParams plan_of(const Tensor& expert_ids, int experts) {
  return {integers(expert_ids), static_cast<int>(expert_ids.numel()),
          static_cast<int>(last_size(expert_ids)), experts};
}

// Points each array into one allocation, which the result keeps.
inline Tensor allocate(const Device& device,
                       std::initializer_list<std::pair<int32_t**, int64_t>> arrays) {
  int64_t total = 0;
  for (const auto& array : arrays) total += array.second;
  const Tensor storage = device.empty({total}, DataType::INT32);
  int32_t* next = int32s(storage);
  for (const auto& [pointer, size] : arrays) {
    *pointer = next;
    next += size;
  }
  return storage;
}

}  // namespace paddle_moe
