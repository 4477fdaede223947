// input_act [T,H], indices [T,K] or [T] → y [R,H], row_id_map int32 [K·T].
// int options: num_out_tokens, which is R if positive (otherwise R = T·K)
#include "ops/support/register.h"
#include "ops/support/rows.h"

namespace paddle_moe::permute {

int64_t choices(const Shape& indices) { return indices.size() == 1 ? 1 : axis(indices, 1); }

int64_t out_rows(int64_t pairs, const IntOptions& ints) {
  return option(ints, 0, 0) > 0 ? ints[0] : pairs;
}

std::vector<Tensor> forward(const Tensor& x, const Tensor& indices, const IntOptions& ints,
                            const FloatOptions&) {
  const Device device("input_act", x);
  SpreadParams copy{copied_rows("input_act", x)};
  const auto [tokens, width] = check_rank("input_act", x, 2, "[T, H]");
  device.check_here("indices", indices);
  check_integers("indices", indices);
  const int64_t top_k = choices(indices.shape());
  if (indices.shape() != Shape{tokens})
    check_shape("indices", indices, {tokens, top_k}, "[T] or [T, K]");
  check_range("K, the last axis of indices,", top_k, 1, kMaxChoices);
  check_pairs(tokens, top_k);

  PlanParams plan = plan_of(indices, kMaxExperts);
  const Tensor map = device.empty({plan.pairs}, DataType::INT32);
  plan.top_k = top_k;
  plan.positions = int32s(map);
  plan.choice_major = true;
  plan.limit = out_rows(plan.pairs, ints);
  copy.map = {integers(map), tokens, plan.top_k, plan.limit, true};
  return {sort_rows(device, x, {plan, copy}, {plan.limit, width}), map};
}

std::vector<Tensor> backward(const Tensor& indices, const Tensor& map, const Tensor& dy,
                             const IntOptions&, const FloatOptions&) {
  const Device device("the gradient of y", dy);
  const int tokens = indices.shape()[0], top_k = choices(indices.shape()), rows = dy.shape()[0];
  return {sum_rows(device, dy,
                   {{address(dy), row_dtype("the gradient of y", dy)},
                    {integers(map), tokens, top_k, rows, true}})};
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape& indices, const IntOptions& ints,
                                const FloatOptions&) {
  const int64_t pairs = product(axis(x, 0), choices(indices));
  return {{out_rows(pairs, ints), axis(x, 1)}, {pairs}};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&) {
  return {x, DataType::INT32};
}

std::vector<Shape> infer_grad_shapes(const Shape& indices, const Shape&, const Shape& dy) {
  return {{axis(indices, 0), axis(dy, 1)}};
}

std::vector<DataType> infer_grad_dtypes(const DataType&, const DataType&, const DataType& dy) {
  return {dy};
}

}  // namespace paddle_moe::permute

PADDLE_MOE_OP(permute).Inputs({"input_act", "indices"}).Outputs({"y", "row_id_map"});
PADDLE_MOE_GRAD_OP(permute)
    .Inputs({"indices", "row_id_map", paddle::Grad("y")})
    .Outputs({paddle::Grad("input_act")})
    .SetInferShapeFn(paddle_moe::as_inference<paddle_moe::permute::infer_grad_shapes>)
    .SetInferDtypeFn(paddle_moe::as_inference<paddle_moe::permute::infer_grad_dtypes>);
