// load int64 [E] += each expert's number of entries in expert_ids [..., K].
#include "kernels/routing/load.h"
#include "ops/support/load.h"

namespace paddle_moe::count_load {

void forward(Tensor& load, const Tensor& expert_ids, const IntOptions&, const FloatOptions&) {
  const Device device("load", load);
  const int experts = check_load(load);
  const auto [tokens, top_k] = check_pair_integers(device, "expert_ids", expert_ids, kAnyTokens);
  if (tokens == 0) return;
  device.launch(
      CountLoadParams{integers(expert_ids), load.data<int64_t>(), tokens * top_k, experts});
}

}  // namespace paddle_moe::count_load

PADDLE_MOE_IN_PLACE_OP(count_load)
    .Inputs({"load", "expert_ids"})
    .Outputs({"new_load"})
    .SetInplaceMap({{"load", "new_load"}});
