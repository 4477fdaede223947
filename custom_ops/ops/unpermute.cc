// input_act [R,H], row_id_map [K·T], probs [T,K] → y [T,H].
// unpermute_sum is the same without probs, since a gradient op cannot have an optional output.
// unpermute_backward is unpermute's gradient as an op of its own.
// int options: Fp8Format, K (unpermute_sum only)
#include "ops/support/register.h"
#include "ops/support/rows.h"

namespace paddle_moe::unpermute {

RowSum checked(const Device& device, const Tensor& x, const Tensor& row_id_map,
               const OptionalTensor& probs, const IntOptions& ints) {
  const Floats rows{address(x), row_dtype("input_act", x, Fp8Format(option(ints, 0, 0)))};
  const int row_count = check_rank("input_act", x, 2, "[R, H]").rows;
  device.check_here("row_id_map", row_id_map);
  check_integers("row_id_map", row_id_map);
  const int64_t top_k = probs ? check_rank("probs", *probs, 2, "[T, K]").width : option(ints, 1, 1);
  check_range(probs ? "K, the last axis of probs," : "top_k", top_k, 1, kMaxChoices);
  const int64_t tokens = probs ? probs->shape()[0] : ceil_div(row_id_map.numel(), top_k);
  check_pairs(tokens, top_k);
  check_shape("row_id_map", row_id_map, {tokens * top_k}, "[K·T]");
  if (probs) check_pair_weights(device, "probs", *probs, probs->shape());
  const RowMap map{integers(row_id_map), static_cast<int>(tokens), static_cast<int>(top_k),
                   row_count, true};
  return {x, {rows, map, floats(probs)}, "row_id_map", row_id_map};
}

std::vector<Tensor> forward(const Tensor& x, const Tensor& row_id_map, const Tensor& probs,
                            const IntOptions& ints, const FloatOptions&) {
  const Device device("input_act", x);
  return {checked(device, x, row_id_map, probs, ints).forward(device)};
}

std::vector<Tensor> backward(const Tensor& x, const Tensor& row_id_map, const Tensor& probs,
                             const Tensor& dy, const IntOptions& ints, const FloatOptions&) {
  const Device device("input_act", x);
  return checked(device, x, row_id_map, probs, ints).backward(device, dy, probs);
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape&, const Shape& probs) {
  return {{axis(probs, 0), axis(x, 1)}};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&) {
  return {x};
}

}  // namespace paddle_moe::unpermute

namespace paddle_moe::unpermute_backward {

std::vector<Tensor> forward(const Tensor& dy, const Tensor& x, const Tensor& row_id_map,
                            const Tensor& probs, const IntOptions& ints,
                            const FloatOptions& reals) {
  return unpermute::backward(x, row_id_map, probs, dy, ints, reals);
}

std::vector<Shape> infer_shapes(const Shape&, const Shape& x, const Shape&, const Shape& probs) {
  return {x, probs};
}

std::vector<DataType> infer_dtypes(const DataType&, const DataType& x, const DataType&,
                                   const DataType& probs) {
  return {x, probs};
}

}  // namespace paddle_moe::unpermute_backward

namespace paddle_moe::unpermute_sum {

std::vector<Tensor> forward(const Tensor& x, const Tensor& row_id_map, const IntOptions& ints,
                            const FloatOptions&) {
  const Device device("input_act", x);
  return {unpermute::checked(device, x, row_id_map, {}, ints).forward(device)};
}

std::vector<Tensor> backward(const Tensor& x, const Tensor& row_id_map, const Tensor& dy,
                             const IntOptions& ints, const FloatOptions&) {
  const Device device("input_act", x);
  return unpermute::checked(device, x, row_id_map, {}, ints).backward(device, dy);
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape& row_id_map, const IntOptions& ints,
                                const FloatOptions&) {
  const int64_t pairs = axis(row_id_map, 0);
  return {{pairs < 0 ? -1 : pairs / std::max(1, option(ints, 1, 1)), axis(x, 1)}};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&) { return {x}; }

}  // namespace paddle_moe::unpermute_sum

PADDLE_MOE_OP(unpermute).Inputs({"input_act", "row_id_map", "probs"}).Outputs({"y"});
PADDLE_MOE_GRAD_OP(unpermute)
    .Inputs({"input_act", "row_id_map", "probs", paddle::Grad("y")})
    .Outputs({paddle::Grad("input_act"), paddle::Grad("probs")});
PADDLE_MOE_OP(unpermute_backward)
    .Inputs({"dy", "input_act", "row_id_map", "probs"})
    .Outputs({"d_input_act", "d_probs"});
PADDLE_MOE_OP(unpermute_sum).Inputs({"input_act", "row_id_map"}).Outputs({"y"});
PADDLE_MOE_GRAD_OP(unpermute_sum)
    .Inputs({"input_act", "row_id_map", paddle::Grad("y")})
    .Outputs({paddle::Grad("input_act")});
