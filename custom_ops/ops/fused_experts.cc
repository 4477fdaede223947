// x [..., H], expert_ids and weights [..., K], w_in [E,H,2I] or [E,H,I], w_out [E,I,H],
// b_in and b_out [E,N] or [E,1,N] → y like x.
// int options: activation
#include "ops/support/experts.h"
#include "ops/support/register.h"

namespace paddle_moe::fused_experts {

std::vector<Tensor> forward(const Tensor& x, const Tensor& expert_ids, const Tensor& weights,
                            const Tensor& w_in, const Tensor& w_out, const OptionalTensor& b_in,
                            const OptionalTensor& b_out, const IntOptions& ints,
                            const FloatOptions&) {
  const Device device("x", x);
  check_floats("x", x);
  const int tokens = check_matrix("x", x).rows;
  check_weight_rank("w_in", w_in, 3, "[E, H, 2I] or [E, H, I]");
  const int64_t num_experts = w_in.shape()[0];
  check_range("the number of experts", num_experts, 1, kMaxExperts);
  const FeedForward experts{w_in, w_out, b_in, b_out, activation_option(ints, 0)};
  experts.check(device, x, {num_experts});

  device.check_here("expert_ids", expert_ids);
  check_integers("expert_ids", expert_ids);
  const auto [id_rows, top_k] = check_matrix("expert_ids", expert_ids);
  if (id_rows != tokens) {
    refuse("expert_ids must have shape [T, K] with T = ", tokens, ", the tokens of x, got ",
           text(expert_ids.shape()));
  }
  check_range("K, the last axis of expert_ids,", top_k, 1, lesser<int>(num_experts, kMaxChoices));
  check_pairs(tokens, top_k);
  device.check_here("weights", weights);
  check_floats("weights", weights);
  check_shape("weights", weights, expert_ids.shape(), "[T, K]");
  return {run_experts(device, x, {weights, expert_ids}, experts)};
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape&, const Shape&, const Shape&,
                                const Shape&, const OptionalShape&, const OptionalShape&) {
  return {x};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&,
                                   const DataType&, const DataType&, const OptionalDataType&,
                                   const OptionalDataType&) {
  return {x};
}

}  // namespace paddle_moe::fused_experts

PADDLE_MOE_OP(fused_experts)
    .Inputs({"x", "expert_ids", "weights", "w_in", "w_out", paddle::Optional("b_in"),
             paddle::Optional("b_out")})
    .Outputs({"y"});
