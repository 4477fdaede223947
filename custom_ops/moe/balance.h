// The router's auxiliary losses, and the experts' load.
#pragma once

#include "kernels/routing/load.h"
#include "kernels/routing/loss.h"
#include "moe/routing.h"

namespace paddle_moe {

// Checks the logits. The caller still has to set the summary.
inline LossInputs loss_inputs(const Tensor& logits, const LossOptions& options) {
  check_floats("logits", logits);
  const auto [tokens, experts] = check_matrix("logits", logits);
  check_range("the number of experts", experts, 1, kMaxExperts);
  const Shape shape = logits.shape();
  const bool by_sequence = options.sequence != 0 && shape.size() > 2 && tokens > 0;
  const int length = by_sequence ? shape[shape.size() - 2] : tokens;
  return {floats(logits), by_sequence ? tokens / length : 1, length, experts, options, nullptr};
}

// Returns the loss, and a summary of the ids and the mask for its gradient.
inline Tensors loss_and_summary(const Device& device, const Tensor& logits,
                                const Tensor& expert_ids, const Tensor& mask,
                                const LossOptions& options) {
  TallyParams tally{loss_inputs(logits, options)};
  LossInputs& in = tally.in;
  check_mask(device, mask, in.tokens());
  tally.mask = mask_data(mask);
  if (expert_ids.defined()) {
    tally.top_k = check_pair_integers(device, "expert_ids", expert_ids, in.tokens()).width;
    tally.expert_ids = integers(expert_ids);
  } else if (in.tokens() > 0 && (in.options.balance != 0 || in.options.sequence != 0)) {
    refuse("expert_ids must be given for the load-balance and sequence losses, got None");
  }
  const Tensor summary = device.int32_arrays({{&in.summary, in.summary_cells()}});
  const Tensor terms = device.empty({in.tokens()}, DataType::FLOAT32);
  Tensor loss = device.empty({}, DataType::FLOAT32);
  if (in.tokens() > 0) device.launch(tally);
  device.launch(LossParams{in, float32s(terms), loss.data<float>()});
  return {loss, summary};
}

inline Tensor loss_gradient(const Device& device, const Tensor& logits, const Tensor& summary,
                            const Tensor& d_loss, const LossOptions& options) {
  // A scalar's gradient may come as [1].
  check_gradient(device, d_loss, Shape(d_loss.dims().size(), 1), DataType::FLOAT32);
  LossInputs in = loss_inputs(logits, options);
  in.summary = int32s(summary);
  Tensor d_logits = device.empty(logits.shape(), logits.dtype());
  if (in.tokens() > 0) {
    device.launch(LossGradientParams{in, d_loss.data<float>(), writable(d_logits)});
  }
  return d_logits;
}

// Checks load [E], and returns E.
inline int check_load(const Tensor& load) {
  check_dtype("load", load, {DataType::INT64});
  const int experts = check_rank("load", load, 1, "[E]").width;
  check_range("the number of experts", experts, 1, kMaxExperts);
  return experts;
}

inline void add_to_load(const Device& device, const Tensor& load, const Tensor& expert_ids) {
  const int experts = check_load(load);
  const auto [tokens, top_k] = check_pair_integers(device, "expert_ids", expert_ids, kAnyTokens);
  if (tokens == 0) return;
  device.launch(CountLoadParams{integers(expert_ids), int64s(load), tokens * top_k, experts});
}

// Moves the bias one step against the load, and clears the load.
inline void step_selection_bias(const Device& device, const Tensor& selection_bias,
                                const Tensor& load, float rate) {
  device.check_here("load", load);
  const int experts = check_load(load);
  check_dtype("selection_bias", selection_bias, {DataType::FLOAT32}, " to take small steps");
  check_selection_bias_shape(selection_bias, experts);
  device.launch(BalanceParams{float32s(selection_bias), int64s(load), experts, rate});
}

}  // namespace paddle_moe
