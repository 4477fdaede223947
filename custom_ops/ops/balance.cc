// Balancing the experts' load. The two ops on the load change their inputs in place, so that a
// static graph or a CUDA graph keeps counting into the same tensor.
#include "moe/balance.h"

#include "ops/arguments.h"

// logits [..., S, E], expert_ids [..., S, K], mask [..., S] → loss, a float32 scalar, and an int32
// summary of the ids and the mask. The gradient op cannot take those two themselves: under
// non-reentrant recompute, Paddle 2.6 crashes when it saves an optional input that is absent.
namespace paddle_moe::router_loss {

MOE_INPUTS(logits, OPTIONAL(expert_ids), OPTIONAL(mask));

LossOptions losses_of(const Options& options) {
  return {score_function_of(options.scoring), options.balance, options.sequence, options.z};
}

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("logits", in.logits);
  return loss_and_summary(device, in.logits, in.expert_ids, in.mask, losses_of(options));
}

Shapes infer_shapes(const Inputs<Shape>&) { return {Shape{}, Shape{-1}}; }

DataTypes infer_dtypes(const Inputs<DataType>&) { return {DataType::FLOAT32, DataType::INT32}; }

MOE_OP(router_loss, loss, summary);

MOE_GRAD_INPUTS(logits, summary, GRAD(loss));

Tensors backward(const GradInputs<Tensor>& in, const Options& options) {
  const Device device("logits", in.logits);
  return {loss_gradient(device, in.logits, in.summary, in.d_loss, losses_of(options))};
}

MOE_GRAD_OP(router_loss, logits);

}  // namespace paddle_moe::router_loss

// load int64 [E] += each expert's number of entries in expert_ids [..., K].
namespace paddle_moe::count_load {

MOE_INPUTS(load, expert_ids);

Tensors forward(const Inputs<Tensor>& in, const Options&) {
  add_to_load(Device("load", in.load), in.load, in.expert_ids);
  return {};
}

MOE_IN_PLACE_OP(count_load, load);

}  // namespace paddle_moe::count_load

// selection_bias float32 [E] += rate · sign(mean load − load), then load int64 [E] = 0.
namespace paddle_moe::balance_bias {

MOE_INPUTS(selection_bias, load);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("selection_bias", in.selection_bias);
  step_selection_bias(device, in.selection_bias, in.load, options.rate);
  return {};
}

MOE_IN_PLACE_OP(balance_bias, selection_bias, load);

}  // namespace paddle_moe::balance_bias
