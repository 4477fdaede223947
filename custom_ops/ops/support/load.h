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

// Every output is an input, so Paddle infers their shapes and dtypes itself.
#define PADDLE_MOE_IN_PLACE_OP(name)                                                 \
  PD_BUILD_OP(static_op_paddle_moe_##name)                                           \
      .Attrs({"int_options: std::vector<int>", "float_options: std::vector<float>"}) \
      .SetKernelFn(PD_KERNEL(paddle_moe::name::forward))
