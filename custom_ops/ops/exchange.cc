// The ops of a layer that is spread over ranks. They are eager, so no exported model holds them.
#include "moe/exchange.h"

#include "ops/arguments.h"

namespace paddle_moe {
namespace {

// Paddle wants a shape and a dtype for each output, although it will not use them.
template <int kOutputs>
constexpr auto unknown_shapes = [](const auto&) { return Shapes(kOutputs, Shape{-1}); };
template <int kOutputs>
constexpr auto unknown_dtypes = [](const auto&) { return DataTypes(kOutputs, DataType::FLOAT32); };

}  // namespace
}  // namespace paddle_moe

// expert_ids [..., K] → see plan_destinations().
namespace paddle_moe::plan_exchange {

MOE_INPUTS(expert_ids);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("expert_ids", in.expert_ids);
  CallHeader call{};
  call.hidden_size = options.hidden_size, call.dtype = options.dtype, call.flags = options.flags;
  return plan_destinations(device, in.expert_ids, options.num_experts, options.ranks,
                           options.max_tokens_per_rank, call);
}

constexpr auto infer_shapes = unknown_shapes<3>;
constexpr auto infer_dtypes = unknown_dtypes<3>;

MOE_OP(plan_exchange, positions, row_slots, summary);

}  // namespace paddle_moe::plan_exchange

// x [..., H], its FP8 scales, expert_ids and weights [..., K], and the plan → a message of `rows`.
namespace paddle_moe::pack_tokens {

MOE_INPUTS(x, OPTIONAL(x_scales), expert_ids, weights, positions, row_slots);

template <class AnyInputs>
Message message_of(const Device& device, const AnyInputs& in) {
  return {device, check_matrix("x", in.x).width, in.x.dtype(),
          check_matrix("weights", in.weights).width};
}

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("x", in.x);
  device.check_here("expert_ids", in.expert_ids), device.check_here("weights", in.weights);
  check_range("the message's rows", options.rows, 1, in.row_slots.numel());
  PackParams params{};
  params.copy.map = slot_map(in.positions, options.rows);
  params.copy.row_pairs = int32s(in.row_slots);
  params.expert_ids = integers(in.expert_ids), params.experts = options.num_experts;
  return {message_of(device, in).pack(in.x, in.x_scales, in.weights, params)};
}

constexpr auto infer_shapes = unknown_shapes<1>;
constexpr auto infer_dtypes = unknown_dtypes<1>;

MOE_OP(pack_tokens, message);

MOE_GRAD_INPUTS(x, weights, positions, GRAD(message));

Tensors backward(const GradInputs<Tensor>& in, const Options&) {
  const Device device("the message's gradient", in.d_message);
  return message_of(device, in).sum(in.d_message, in.positions, in.x, in.weights);
}

MOE_GRAD_OP(pack_tokens, x, weights);

}  // namespace paddle_moe::pack_tokens

// A message → see Message::unpack(). With `fp8_format`, x is FP8 and `dtype` does not count.
namespace paddle_moe::unpack_tokens {

MOE_INPUTS(message);

Message message_of(const Device& device, const Options& options) {
  return {device, options.hidden_size,
          options.fp8_format ? DataType::UINT8 : dtype_of(options.dtype), options.top_k};
}

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("the message", in.message);
  return message_of(device, options).unpack(in.message, options.first_expert);
}

constexpr auto infer_shapes = unknown_shapes<4>;
constexpr auto infer_dtypes = unknown_dtypes<4>;

MOE_OP(unpack_tokens, x, x_scales, expert_ids, weights);

MOE_GRAD_INPUTS(GRAD(x), GRAD(weights));

Tensors backward(const GradInputs<Tensor>& in, const Options& options) {
  const Device device("the gradient of x", in.d_x);
  PackParams params{};
  params.copy.map = same_rows(check_matrix("the gradient of x", in.d_x).rows);
  return {message_of(device, options).pack(in.d_x, kAbsent, in.d_weights, params)};
}

constexpr auto infer_grad_shapes = unknown_shapes<1>;
constexpr auto infer_grad_dtypes = unknown_dtypes<1>;

MOE_GRAD_OP_WITH_INFERENCE(unpack_tokens, message);

}  // namespace paddle_moe::unpack_tokens

// The ranks' results [rows,H], the plan's positions [..., slots] and add_to [..., H] → their sum.
namespace paddle_moe::sum_results {

MOE_INPUTS(results, positions, OPTIONAL(add_to));

template <class AnyInputs>
Tensor sum(const AnyInputs& in) {
  const Device device("the results", in.results);
  const auto [rows, hidden] = check_matrix("the results", in.results);
  const Tensor y = device.empty(with_last(in.positions.shape(), hidden), in.results.dtype());
  if (in.add_to.defined()) check_like_x(device, "the shared expert's result", in.add_to, y);
  return combine_into(device, y, {floats(in.results), slot_map(in.positions, rows)}, {in.add_to});
}

Tensors forward(const Inputs<Tensor>& in, const Options&) { return {sum(in)}; }

constexpr auto infer_shapes = unknown_shapes<1>;
constexpr auto infer_dtypes = unknown_dtypes<1>;

MOE_OP(sum_results, y);

}  // namespace paddle_moe::sum_results

namespace paddle_moe::trainable_sum_results {

MOE_INPUTS(results, positions, add_to);

Tensors forward(const Inputs<Tensor>& in, const Options&) { return {sum_results::sum(in)}; }

constexpr auto infer_shapes = unknown_shapes<1>;
constexpr auto infer_dtypes = unknown_dtypes<1>;

MOE_OP(trainable_sum_results, y);

MOE_GRAD_INPUTS(results, positions, add_to, GRAD(y));

Tensors backward(const GradInputs<Tensor>& in, const Options&) {
  const Device device("the results", in.results);
  const auto [rows, hidden] = check_matrix("the results", in.results);
  check_gradient(device, in.d_y, with_last(in.positions.shape(), hidden), in.results.dtype());
  const SpreadParams copy{floats(in.d_y), slot_map(in.positions, rows)};
  return {spread_with_zeros(device, in.d_y, copy, in.results.shape()),
          in.add_to.defined() ? device.alias(in.d_y) : Tensor()};
}

MOE_GRAD_OP(trainable_sum_results, results, add_to);

}  // namespace paddle_moe::trainable_sum_results

// x → x twice, in the same memory. So our kernel sums its two gradients, and not Paddle's.
namespace paddle_moe::fork_tensor {

MOE_INPUTS(x);

Tensors forward(const Inputs<Tensor>& in, const Options&) {
  return Tensors(2, Device("x", in.x).alias(in.x));
}

constexpr auto infer_shapes = unknown_shapes<2>;
constexpr auto infer_dtypes = unknown_dtypes<2>;

MOE_OP(fork_tensor, first, second);

MOE_GRAD_INPUTS(GRAD(first), GRAD(second));

Tensors backward(const GradInputs<Tensor>& in, const Options&) {
  // An output that was not used has no gradient.
  const Tensor& either =
      in.d_first.initialized() || !in.d_second.defined() ? in.d_first : in.d_second;
  const Device device("the gradient of x", either);
  if (!in.d_first.initialized() || !in.d_second.initialized()) return {device.alias(either)};
  return {sum_as(device, either.shape(), either.dtype(), in.d_first, in.d_second)};
}

constexpr auto infer_grad_shapes = unknown_shapes<1>;
constexpr auto infer_grad_dtypes = unknown_dtypes<1>;

MOE_GRAD_OP_WITH_INFERENCE(fork_tensor, x);

}  // namespace paddle_moe::fork_tensor
