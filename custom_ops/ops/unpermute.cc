// input_act [R,H], row_id_map [K·T], probs [T,K] → y [T,H].
// unpermute_sum is the same without probs, since a gradient op cannot have an optional output.
// unpermute_backward is unpermute's gradient as an op of its own.
// int options: Fp8Format, K (unpermute_sum only)
#include "ops/support/register.h"
#include "ops/support/rows.h"

namespace paddle_moe::unpermute {

// One call's checked arguments.
struct Call {
  const Device device;
  Floats rows;
  RowMap map;

  Call(const Tensor& x, const Tensor& row_id_map, const OptionalTensor& probs,
       const IntOptions& ints)
      : device("input_act", x),
        rows{address(x), row_dtype("input_act", x, Fp8Format(option(ints, 0, 0)))} {
    const int row_count = check_rank("input_act", x, 2, "[R, H]").rows;
    device.check_here("row_id_map", row_id_map);
    check_integers("row_id_map", row_id_map);
    const int64_t top_k =
        probs ? check_rank("probs", *probs, 2, "[T, K]").width : option(ints, 1, 1);
    check_range(probs ? "K, the last axis of probs," : "top_k", top_k, 1, kMaxChoices);
    const int64_t tokens = probs ? probs->shape()[0] : ceil_div(row_id_map.numel(), top_k);
    check_pairs(tokens, top_k);
    check_shape("row_id_map", row_id_map, {tokens * top_k}, "[K·T]");
    if (probs) check_pair_weights(device, "probs", *probs, probs->shape());
    map = {integers(row_id_map), static_cast<int>(tokens), static_cast<int>(top_k), row_count,
           true};
    check_positions("row_id_map", map, row_id_map);
  }

  // Completes `copy`, and returns the gradient of input_act.
  Tensor spread(const Tensor& x, const Tensor& dy, SpreadParams copy) const {
    device.check_here("dy", dy);
    check_dtype("dy", dy, {x.dtype()}, " like input_act");
    check_shape("dy", dy, {map.tokens, x.shape()[1]}, "[T, H]");
    InvertParams inverse{map};
    const Tensor storage = allocate(device, {{&inverse.row_pairs, map.rows}});
    device.launch(inverse);
    copy.x = {address(dy), rows.dtype};
    copy.map = map;
    copy.row_pairs = inverse.row_pairs;
    return spread_rows(device, dy, copy, x.shape());
  }
};

std::vector<Tensor> forward(const Tensor& x, const Tensor& row_id_map, const Tensor& probs,
                            const IntOptions& ints, const FloatOptions&) {
  const Call call(x, row_id_map, probs, ints);
  return {sum_rows(call.device, x, {call.rows, call.map, floats(probs)})};
}

std::vector<Tensor> backward(const Tensor& x, const Tensor& row_id_map, const Tensor& probs,
                             const Tensor& dy, const IntOptions& ints, const FloatOptions&) {
  const Call call(x, row_id_map, probs, ints);
  Tensor dprobs = call.device.empty(probs.shape(), probs.dtype());
  SpreadParams copy;
  copy.weights = floats(probs);
  copy.dot_rows = call.rows.data;
  copy.dots = writable(dprobs);
  return {call.spread(x, dy, copy), dprobs};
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
  const unpermute::Call call(x, row_id_map, {}, ints);
  return {sum_rows(call.device, x, {call.rows, call.map})};
}

std::vector<Tensor> backward(const Tensor& x, const Tensor& row_id_map, const Tensor& dy,
                             const IntOptions& ints, const FloatOptions&) {
  return {unpermute::Call(x, row_id_map, {}, ints).spread(x, dy, {})};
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
