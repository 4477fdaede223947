// Each expert's load, and the step of the selection bias that evens it out.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/target.h"

namespace paddle_moe {

struct CountLoadParams {
  Integers expert_ids;  // [pairs]
  int64_t* load;        // [E], added to
  int pairs;
  int experts;
};

struct BalanceParams {
  float* selection_bias;  // [E], added to
  int64_t* load;          // [E], read and then zeroed
  int experts;
  float rate;
};

Status run(const CountLoadParams& params, const Cpu& cpu);
Status run(const CountLoadParams& params, const Gpu& gpu);
Status run(const BalanceParams& params, const Cpu& cpu);
Status run(const BalanceParams& params, const Gpu& gpu);

// sign(total / experts − load), in integers: as floats, large loads that are close would be equal.
MOE_HOST_DEVICE int bias_direction(int64_t load, int64_t total, int experts) {
  const int64_t whole_mean = total / experts;
  return load == whole_mean ? total % experts > 0 : load < whole_mean ? 1 : -1;
}

}  // namespace paddle_moe
