// Paddle treats the result of a gradient op as a constant unless that op has a gradient op of its
// own, so a second derivative would silently be zero. Here each gets one that raises.
//
// The ops are compiled as one unit in the order of their file names, and this file must come last.
#include <exception>

#include "ops/support/register.h"

namespace paddle_moe::second_derivative {

void refuse_it(paddle::CustomOpKernelContext*) {
  refuse("paddle_moe's ops have no second derivatives: detach a gradient that was made with ",
         "create_graph=True before you differentiate what follows from it");
}

// The new op needs no inputs or outputs: Paddle links it to all that the gradient op has read.
const bool registered = [] {
  constexpr size_t kSecondGradient = 2;  // the place after an op and its gradient op
  for (const auto& op : paddle::OpMetaInfoMap::Instance().GetMap()) {
    if (op.first.rfind("static_op_paddle_moe_", 0) != 0) continue;
    try {
      paddle::OpMetaInfoBuilder(std::string(op.first), kSecondGradient).SetKernelFn(refuse_it);
    } catch (const std::exception&) {
      // The op has no gradient op. We cannot count its entries to learn that, because their size
      // depends on whether Paddle was built with TensorRT.
    }
  }
  return true;
}();

}  // namespace paddle_moe::second_derivative
