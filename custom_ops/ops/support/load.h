// What the ops on the experts' load share. They change their inputs in place, so that a static
// graph or a CUDA graph keeps counting into the same tensor.
#pragma once

#include "ops/support/plan.h"
#include "ops/support/register.h"

namespace paddle_moe {

// Checks load [E], and returns E.
inline int check_load(const Tensor& load) {
  check_dtype("load", load, {DataType::INT64});
  const int experts = check_rank("load", load, 1, "[E]").width;
  check_range("the number of experts", experts, 1, kMaxExperts);
  return experts;
}

}  // namespace paddle_moe
