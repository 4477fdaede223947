// x [T,H], topk_idx [T,K] → permute_output [E,M,H], token_nums_per_expert int32 [E],
// permute_indices_per_token int32 [T,K].
// int options: E, M
#include "ops/support/register.h"
#include "ops/support/rows.h"

namespace paddle_moe::deepgemm_permute {

std::vector<Tensor> forward(const Tensor& x, const Tensor& expert_ids, const IntOptions& ints,
                            const FloatOptions&) {
  const int experts = option(ints, 0, 1), capacity = option(ints, 1, 1);
  const Device device("x", x);
  const Floats source = copied_rows("x", x);
  const auto [tokens, width] = check_rank("x", x, 2, "[T, H]");
  check_range("num_experts", experts, 1, kMaxExperts);
  check_range("max_tokens_per_expert", capacity, 0, INT32_MAX / experts);
  check_pair_integers(device, "topk_idx", expert_ids, tokens);

  PlanParams plan = plan_of(expert_ids, experts);
  const Tensor counts = device.empty({experts}, DataType::INT32);
  const Tensor positions = device.empty(expert_ids.shape(), DataType::INT32);
  const Tensor storage = allocate(device, {{&plan.scratch, plan.scratch_size()}});
  plan.counts = int32s(counts);
  plan.positions = int32s(positions);
  plan.within_expert = true;
  plan.limit = capacity;
  device.launch(plan);
  const RowMap map{integers(positions), tokens, plan.top_k, capacity, false,
                   plan.expert_ids,     experts};
  const Tensor rows = spread_rows(device, x, {source, map}, {experts, capacity, width});
  check_none_dropped(expert_ids, experts, positions, "max_tokens_per_expert is too small");
  return {rows, counts, positions};
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape& expert_ids, const IntOptions& ints,
                                const FloatOptions&) {
  return {{option(ints, 0, 1), option(ints, 1, 1), axis(x, 1)}, {option(ints, 0, 1)}, expert_ids};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&) {
  return {x, DataType::INT32, DataType::INT32};
}

}  // namespace paddle_moe::deepgemm_permute

PADDLE_MOE_OP(deepgemm_permute)
    .Inputs({"x", "topk_idx"})
    .Outputs({"permute_output", "token_nums_per_expert", "permute_indices_per_token"});
