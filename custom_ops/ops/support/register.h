// Every op has the same two attributes: lists of options, which may grow. A registered op's name,
// inputs, outputs and attributes are stored in exported models, so none of them may ever change.
#pragma once

#include "ops/support/adapters.h"

namespace paddle_moe {

inline std::vector<std::string> gradients_of(std::vector<std::string> names) {
  for (std::string& name : names) name = paddle::Grad(name);
  return names;
}

}  // namespace paddle_moe

#define PADDLE_MOE_ATTRS {"int_options: std::vector<int>", "float_options: std::vector<float>"}

// The prefix keeps these apart from other libraries' ops in the same process. Where every output is
// an input, Paddle infers their shapes and dtypes itself.
#define PADDLE_MOE_IN_PLACE_OP(name)       \
  PD_BUILD_OP(static_op_paddle_moe_##name) \
      .Attrs(PADDLE_MOE_ATTRS)             \
      .SetKernelFn(paddle_moe::as_kernel<paddle_moe::name::forward>)

#define PADDLE_MOE_OP(name)                                                      \
  PADDLE_MOE_IN_PLACE_OP(name)                                                   \
      .SetInferShapeFn(paddle_moe::as_inference<paddle_moe::name::infer_shapes>) \
      .SetInferDtypeFn(paddle_moe::as_inference<paddle_moe::name::infer_dtypes>)

// Paddle infers a gradient's shape and dtype only if its tensor is an input of this op too.
#define PADDLE_MOE_GRAD_OP(name)                \
  PD_BUILD_GRAD_OP(static_op_paddle_moe_##name) \
      .Attrs(PADDLE_MOE_ATTRS)                  \
      .SetKernelFn(paddle_moe::as_kernel<paddle_moe::name::backward>)
