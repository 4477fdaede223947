// ffn_out [E,M,H]; permute_indices_per_token, topk_idx and topk_weights [T,K] → y [T,H].
#include "ops/support/register.h"
#include "ops/support/rows.h"

namespace paddle_moe::deepgemm_depermute {

RowSum checked(const Device& device, const Tensor& x, const Tensor& positions,
               const Tensor& expert_ids, const Tensor& weights) {
  const char* positions_name = "permute_indices_per_token";
  const Floats rows{address(x), row_dtype("ffn_out", x)};
  check_rank("ffn_out", x, 3, "[E, M, H]");
  check_range("the number of experts", x.shape()[0], 1, kMaxExperts);
  check_rank("topk_idx", expert_ids, 2, "[T, K]");
  const auto [tokens, top_k] = check_pair_integers(device, "topk_idx", expert_ids, kAnyTokens);
  check_pair_integers(device, positions_name, positions, tokens);
  check_shape(positions_name, positions, expert_ids.shape(), "[T, K]");
  check_pair_weights(device, "topk_weights", weights, expert_ids.shape());
  const int experts = x.shape()[0], capacity = x.shape()[1];
  const RowMap map{integers(positions),  tokens, top_k, capacity, false,
                   integers(expert_ids), experts};
  return {x, {rows, map, floats(weights)}, positions_name, positions, expert_ids};
}

std::vector<Tensor> forward(const Tensor& x, const Tensor& positions, const Tensor& expert_ids,
                            const Tensor& weights, const IntOptions&, const FloatOptions&) {
  const Device device("ffn_out", x);
  return {checked(device, x, positions, expert_ids, weights).forward(device)};
}

std::vector<Tensor> backward(const Tensor& x, const Tensor& positions, const Tensor& expert_ids,
                             const Tensor& weights, const Tensor& dy, const IntOptions&,
                             const FloatOptions&) {
  const Device device("ffn_out", x);
  return checked(device, x, positions, expert_ids, weights).backward(device, dy, weights);
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape&, const Shape& expert_ids,
                                const Shape&) {
  return {{axis(expert_ids, 0), axis(x, 2)}};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&,
                                   const DataType&) {
  return {x};
}

}  // namespace paddle_moe::deepgemm_depermute

PADDLE_MOE_OP(deepgemm_depermute)
    .Inputs({"ffn_out", "permute_indices_per_token", "topk_idx", "topk_weights"})
    .Outputs({"y"});
PADDLE_MOE_GRAD_OP(deepgemm_depermute)
    .Inputs({"ffn_out", "permute_indices_per_token", "topk_idx", "topk_weights", paddle::Grad("y")})
    .Outputs({paddle::Grad("ffn_out"), paddle::Grad("topk_weights")});
