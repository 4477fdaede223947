// The scatter family, in which the gating gives each pair an offset within its expert.
#include "moe/permute.h"
#include "ops/arguments.h"

// logits [T,E], mask [T] → expert_counts int32 [E]; scores float32, assignments and offsets int32,
// all three [T,K].
namespace paddle_moe::top_k_gating {

MOE_INPUTS(logits, OPTIONAL(mask));

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("logits", in.logits);
  const Selection selection{plain_routing(ScoreFunction::kSoftmax, options.top_k), kAbsent,
                            in.mask};
  const Choices choices = selection.check_and_run(device, in.logits);
  const auto [counts, offsets] =
      counts_and_offsets(device, choices.expert_ids, last_size(in.logits));
  return {counts, choices.weights, choices.expert_ids, offsets};
}

Shapes infer_shapes(const Inputs<Shape>& in, const Options& options) {
  const Shape pairs = with_last(in.logits, options.top_k);
  return {{last_axis(in.logits)}, pairs, pairs, pairs};
}

DataTypes infer_dtypes(const Inputs<DataType>&) {
  return {DataType::INT32, DataType::FLOAT32, DataType::INT32, DataType::INT32};
}

MOE_OP(top_k_gating, expert_counts, scores, assignments, offsets);

MOE_GRAD_INPUTS(logits, assignments, GRAD(scores));

Tensors backward(const GradInputs<Tensor>& in, const Options&) {
  const Device device("logits", in.logits);
  return {selection_gradient(device, in.logits, in.assignments, in.d_scores, kPlainSoftmax)};
}

MOE_GRAD_OP(top_k_gating, logits);

}  // namespace paddle_moe::top_k_gating

// activations [T,H], expert_counts [E], assignments and offsets [T,K]
// → moe_input [T·K,H], expert_cumsum int64 [E], mapped_slots int32 [T,K].
namespace paddle_moe::moe_scatter {

MOE_INPUTS(activations, expert_counts, assignments, offsets);

Tensors forward(const Inputs<Tensor>& in, const Options&) {
  const Device device("activations", in.activations);
  return scatter_rows(device, in.activations, in.expert_counts, in.assignments, in.offsets);
}

Shapes infer_shapes(const Inputs<Shape>& in) {
  const int64_t pairs = times(axis(in.activations, 0), last_axis(in.assignments));
  return {{pairs, axis(in.activations, 1)}, in.expert_counts, in.assignments};
}

DataTypes infer_dtypes(const Inputs<DataType>& in) {
  return {in.activations, DataType::INT64, DataType::INT32};
}

MOE_OP(moe_scatter, moe_input, expert_cumsum, mapped_slots);

MOE_GRAD_INPUTS(mapped_slots, GRAD(moe_input));

Tensors backward(const GradInputs<Tensor>& in, const Options&) {
  const char* name = "the gradient of moe_input";
  const Device device(name, in.d_moe_input);
  const auto [tokens, top_k] = check_matrix("mapped_slots", in.mapped_slots);
  const int rows = check_matrix(name, in.d_moe_input).rows;
  return {copy_gradient(device, name, in.d_moe_input,
                        {integers(in.mapped_slots), tokens, top_k, rows})};
}

Shapes infer_grad_shapes(const GradInputs<Shape>& in) {
  return {{tokens_of(in.mapped_slots), axis(in.d_moe_input, 1)}};
}

DataTypes infer_grad_dtypes(const GradInputs<DataType>& in) { return {in.d_moe_input}; }

MOE_GRAD_OP_WITH_INFERENCE(moe_scatter, activations);

}  // namespace paddle_moe::moe_scatter

// moe_output [R,H], scores and mapped_slots [T,K] → y [T,H].
namespace paddle_moe::moe_gather {

MOE_INPUTS(moe_output, scores, mapped_slots);

template <class AnyInputs>
RowSum sum_of(const Device& device, const AnyInputs& in, const Options& options) {
  return scattered_sum(device, in.moe_output, in.scores, in.mapped_slots, options.normalize_scores);
}

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("moe_output", in.moe_output);
  return {sum_of(device, in, options).forward(device)};
}

Shapes infer_shapes(const Inputs<Shape>& in) {
  return {{axis(in.mapped_slots, 0), axis(in.moe_output, 1)}};
}

DataTypes infer_dtypes(const Inputs<DataType>& in) { return {in.moe_output}; }

MOE_OP(moe_gather, y);

MOE_GRAD_INPUTS(moe_output, scores, mapped_slots, GRAD(y));

Tensors backward(const GradInputs<Tensor>& in, const Options& options) {
  const Device device("moe_output", in.moe_output);
  return sum_of(device, in, options).backward(device, in.d_y, in.scores);
}

MOE_GRAD_OP(moe_gather, moe_output, scores);

}  // namespace paddle_moe::moe_gather
