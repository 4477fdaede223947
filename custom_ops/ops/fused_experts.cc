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
  const FeedForward experts{w_in, w_out, b_in, b_out, activation_option(ints, 0)};
  const int num_experts = experts.check_stacked(device, x);
  check_pair_integers(device, "expert_ids", expert_ids, tokens, lesser(num_experts, kMaxChoices));
  check_pair_weights(device, "weights", weights, expert_ids.shape());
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
