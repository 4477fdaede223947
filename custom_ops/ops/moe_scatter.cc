// activations [T,H], expert_counts [E], assignments and offsets [T,K]
// → moe_input [T·K,H], expert_cumsum int64 [E], mapped_slots int32 [T,K].
#include "kernels/routing/segments.h"
#include "ops/support/register.h"
#include "ops/support/rows.h"

namespace paddle_moe::moe_scatter {

std::vector<Tensor> forward(const Tensor& x, const Tensor& counts, const Tensor& assignments,
                            const Tensor& offsets, const IntOptions&, const FloatOptions&) {
  const Device device("activations", x);
  const Floats source = copied_rows("activations", x);
  const auto [tokens, width] = check_rank("activations", x, 2, "[T, H]");
  device.check_here("expert_counts", counts);
  check_integers("expert_counts", counts);
  check_weight_rank("expert_counts", counts, 1, "[E]");
  const int experts = counts.numel();
  check_range("the number of experts", experts, 1, kMaxExperts);
  const int top_k = check_pair_integers(device, "assignments", assignments, tokens).width;
  check_pair_integers(device, "offsets", offsets, tokens);
  check_shape("offsets", offsets, assignments.shape(), "[T, K]");

  Tensor ends = device.empty({experts}, DataType::INT64);
  const Tensor slots = device.empty(assignments.shape(), DataType::INT32);
  const SpreadParams copy{source, {integers(slots), tokens, top_k}, nullptr, width};
  device.launch(SlotParams{integers(counts), integers(assignments), integers(offsets),
                           ends.data<int64_t>(), int32s(slots), tokens * top_k, experts,
                           copy.first_rows()});
  const Tensor rows = spread_rows(device, x, copy, {tokens * top_k, width});
  check_none_dropped(assignments, experts, slots,
                     "its offset is outside expert_counts, or they sum past T·K");
  return {rows, ends, slots};
}

std::vector<Tensor> backward(const Tensor& slots, const Tensor& dy, const IntOptions&,
                             const FloatOptions&) {
  const char* name = "the gradient of moe_input";
  const Device device(name, dy);
  const auto [tokens, top_k] = check_matrix("mapped_slots", slots);
  const RowMap map{integers(slots), tokens, top_k, check_matrix(name, dy).rows};
  return {sum_rows(device, dy, {{address(dy), row_dtype(name, dy)}, map})};
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape& counts, const Shape& assignments,
                                const Shape&) {
  return {{product(axis(x, 0), axis(assignments, assignments.size() - 1)), axis(x, 1)},
          counts,
          assignments};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&,
                                   const DataType&) {
  return {x, DataType::INT64, DataType::INT32};
}

std::vector<Shape> infer_grad_shapes(const Shape& slots, const Shape& dy) {
  return {{leading_size(slots), axis(dy, 1)}};
}

std::vector<DataType> infer_grad_dtypes(const DataType&, const DataType& dy) { return {dy}; }

}  // namespace paddle_moe::moe_scatter

PADDLE_MOE_OP(moe_scatter)
    .Inputs({"activations", "expert_counts", "assignments", "offsets"})
    .Outputs({"moe_input", "expert_cumsum", "mapped_slots"});
PADDLE_MOE_GRAD_OP(moe_scatter)
    .Inputs({"mapped_slots", paddle::Grad("moe_input")})
    .Outputs({paddle::Grad("activations")})
    .SetInferShapeFn(paddle_moe::as_inference<paddle_moe::moe_scatter::infer_grad_shapes>)
    .SetInferDtypeFn(paddle_moe::as_inference<paddle_moe::moe_scatter::infer_grad_dtypes>);
