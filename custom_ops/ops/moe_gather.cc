// moe_output [R,H], scores and mapped_slots [T,K] → y [T,H].
// int options: normalize_scores
#include "ops/support/register.h"
#include "ops/support/rows.h"

namespace paddle_moe::moe_gather {

RowSum checked(const Device& device, const Tensor& x, const Tensor& scores, const Tensor& slots,
               const IntOptions& ints) {
  const Floats rows{address(x), row_dtype("moe_output", x)};
  const int row_count = check_rank("moe_output", x, 2, "[R, H]").rows;
  check_rank("mapped_slots", slots, 2, "[T, K]");
  const auto [tokens, top_k] = check_pair_integers(device, "mapped_slots", slots, kAnyTokens);
  check_pair_weights(device, "scores", scores, slots.shape());
  const RowMap map{integers(slots), tokens, top_k, row_count};
  return {x, {rows, map, floats(scores), option(ints, 0, 0) != 0}, "mapped_slots", slots};
}

std::vector<Tensor> forward(const Tensor& x, const Tensor& scores, const Tensor& slots,
                            const IntOptions& ints, const FloatOptions&) {
  const Device device("moe_output", x);
  return {checked(device, x, scores, slots, ints).forward(device)};
}

std::vector<Tensor> backward(const Tensor& x, const Tensor& scores, const Tensor& slots,
                             const Tensor& dy, const IntOptions& ints, const FloatOptions&) {
  const Device device("moe_output", x);
  return checked(device, x, scores, slots, ints).backward(device, dy, scores);
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape&, const Shape& slots) {
  return {{axis(slots, 0), axis(x, 1)}};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&) {
  return {x};
}

}  // namespace paddle_moe::moe_gather

PADDLE_MOE_OP(moe_gather).Inputs({"moe_output", "scores", "mapped_slots"}).Outputs({"y"});
PADDLE_MOE_GRAD_OP(moe_gather)
    .Inputs({"moe_output", "scores", "mapped_slots", paddle::Grad("y")})
    .Outputs({paddle::Grad("moe_output"), paddle::Grad("scores")});
