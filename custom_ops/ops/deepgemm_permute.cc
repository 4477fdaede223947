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
  plan.counts = int32s(counts);
  plan.positions = int32s(positions);
  plan.within_expert = true;
  plan.limit = capacity;
  const RowMap map{integers(positions), tokens, plan.top_k, capacity, false,
                   plan.expert_ids,     experts};
  const Tensor rows = sort_rows(device, x, {plan, {source, map}}, {experts, capacity, width});
  check_none_dropped(expert_ids, experts, positions, "max_tokens_per_expert is too small");
  return {rows, counts, positions};
}

std::vector<Tensor> backward(const Tensor& expert_ids, const Tensor& positions, const Tensor& dy,
                             const IntOptions& ints, const FloatOptions&) {
  const int experts = option(ints, 0, 1), capacity = option(ints, 1, 1);
  const char* name = "the gradient of permute_output";
  const Device device(name, dy);
  const auto [tokens, top_k] = check_matrix("topk_idx", expert_ids);
  const RowMap map{integers(positions),  tokens, top_k, capacity, false,
                   integers(expert_ids), experts};
  return {sum_rows(device, dy, {{address(dy), row_dtype(name, dy)}, map})};
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape& expert_ids, const IntOptions& ints,
                                const FloatOptions&) {
  return {{option(ints, 0, 1), option(ints, 1, 1), axis(x, 1)}, {option(ints, 0, 1)}, expert_ids};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&) {
  return {x, DataType::INT32, DataType::INT32};
}

std::vector<Shape> infer_grad_shapes(const Shape& expert_ids, const Shape&, const Shape& dy) {
  return {{leading_size(expert_ids), axis(dy, 2)}};
}

std::vector<DataType> infer_grad_dtypes(const DataType&, const DataType&, const DataType& dy) {
  return {dy};
}

}  // namespace paddle_moe::deepgemm_permute

PADDLE_MOE_OP(deepgemm_permute)
    .Inputs({"x", "topk_idx"})
    .Outputs({"permute_output", "token_nums_per_expert", "permute_indices_per_token"});
PADDLE_MOE_GRAD_OP(deepgemm_permute)
    .Inputs({"topk_idx", "permute_indices_per_token", paddle::Grad("permute_output")})
    .Outputs({paddle::Grad("x")})
    .SetInferShapeFn(paddle_moe::as_inference<paddle_moe::deepgemm_permute::infer_grad_shapes>)
    .SetInferDtypeFn(paddle_moe::as_inference<paddle_moe::deepgemm_permute::infer_grad_dtypes>);
