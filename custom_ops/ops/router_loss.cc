// logits [..., S, E], expert_ids [..., S, K], mask [..., S] → loss, a float32 scalar, and for the
// gradient an int32 summary of the ids and the mask. The gradient op cannot take those two: under
// non-reentrant recompute, Paddle 2.6 crashes on saving an absent optional input.
// int options:   sigmoid
// float options: the weights of the load-balance, sequence and z losses
#include "kernels/routing/loss.h"
#include "ops/support/register.h"
#include "ops/support/routing.h"

namespace paddle_moe::router_loss {

// All but the summary.
LossInputs checked_inputs(const Tensor& logits, const IntOptions& ints, const FloatOptions& reals) {
  check_floats("logits", logits);
  const auto [tokens, experts] = check_matrix("logits", logits);
  check_range("the number of experts", experts, 1, kMaxExperts);
  const LossOptions options{option(ints, 0, 0) != 0, option(reals, 0, 0.f), option(reals, 1, 0.f),
                            option(reals, 2, 0.f)};
  const Shape shape = logits.shape();
  const bool by_sequence = options.sequence != 0 && shape.size() > 2 && tokens > 0;
  const int length = by_sequence ? shape[shape.size() - 2] : tokens;
  return {floats(logits), by_sequence ? tokens / length : 1, length, experts, options, nullptr};
}

std::vector<Tensor> forward(const Tensor& logits, const OptionalTensor& expert_ids,
                            const OptionalTensor& mask, const IntOptions& ints,
                            const FloatOptions& reals) {
  const Device device("logits", logits);
  TallyParams tally{checked_inputs(logits, ints, reals)};
  LossInputs& in = tally.in;
  check_mask(device, mask, in.tokens());
  tally.mask = mask_data(mask);
  if (expert_ids) {
    tally.top_k = check_pair_integers(device, "expert_ids", *expert_ids, in.tokens()).width;
    tally.expert_ids = integers(*expert_ids);
  } else if (in.tokens() > 0 && (in.options.balance != 0 || in.options.sequence != 0)) {
    refuse("expert_ids must be given for the load-balance and sequence losses, got None");
  }
  const Tensor summary = allocate(device, {{&in.summary, in.summary_cells()}});
  const Tensor terms = device.empty({in.tokens()}, DataType::FLOAT32);
  Tensor loss = device.empty({}, DataType::FLOAT32);
  if (in.tokens() > 0) device.launch(tally);
  device.launch(LossParams{in, static_cast<float*>(address(terms)), loss.data<float>()});
  return {loss, summary};
}

std::vector<Tensor> backward(const Tensor& logits, const Tensor& summary, const Tensor& d_loss,
                             const IntOptions& ints, const FloatOptions& reals) {
  const Device device("logits", logits);
  // A scalar's gradient may come as [1].
  check_gradient(device, d_loss, Shape(d_loss.dims().size(), 1), DataType::FLOAT32);
  LossInputs in = checked_inputs(logits, ints, reals);
  in.summary = int32s(summary);
  Tensor d_logits = device.empty(logits.shape(), logits.dtype());
  if (in.tokens() > 0) {
    device.launch(LossGradientParams{in, d_loss.data<float>(), writable(d_logits)});
  }
  return {d_logits};
}

std::vector<Shape> infer_shapes(const Shape&, const OptionalShape&, const OptionalShape&) {
  return {Shape{}, Shape{-1}};
}

std::vector<DataType> infer_dtypes(const DataType&, const OptionalDataType&,
                                   const OptionalDataType&) {
  return {DataType::FLOAT32, DataType::INT32};
}

}  // namespace paddle_moe::router_loss

PADDLE_MOE_OP(router_loss)
    .Inputs({"logits", paddle::Optional("expert_ids"), paddle::Optional("mask")})
    .Outputs({"loss", "summary"});
PADDLE_MOE_GRAD_OP(router_loss)
    .Inputs({"logits", "summary", paddle::Grad("loss")})
    .Outputs({paddle::Grad("logits")});
