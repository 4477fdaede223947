// selection_bias float32 [E] += rate · sign(mean load − load), then load int64 [E] = 0.
// float options: rate
#include "kernels/routing/load.h"
#include "ops/support/load.h"

namespace paddle_moe::balance_bias {

void forward(Tensor& selection_bias, Tensor& load, const IntOptions&, const FloatOptions& reals) {
  const Device device("selection_bias", selection_bias);
  device.check_here("load", load);
  const int experts = check_load(load);
  check_dtype("selection_bias", selection_bias, {DataType::FLOAT32}, " to take small steps");
  check_selection_bias_shape(selection_bias, experts);
  device.launch(BalanceParams{selection_bias.data<float>(), load.data<int64_t>(), experts,
                              option(reals, 0, 0.f)});
}

}  // namespace paddle_moe::balance_bias

PADDLE_MOE_IN_PLACE_OP(balance_bias)
    .Inputs({"selection_bias", "load"})
    .Outputs({"new_selection_bias", "new_load"})
    .SetInplaceMap({{"selection_bias", "new_selection_bias"}, {"load", "new_load"}});
