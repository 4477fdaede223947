// The steps around an all-to-all of tokens: their plan, and packing and unpacking their message.
// Only the Python layers call these, and they have checked the user's tensors.
#pragma once

#include "kernels/routing/destinations.h"
#include "kernels/rows/message.h"
#include "moe/permute.h"
#include "moe/quantize.h"

namespace paddle_moe {

// Returns each slot's row [..., slots], each row's slot, and a summary for the other ranks: `call`,
// and then the tokens and the pairs for each rank. With `max_tokens` there is none. `call` need not
// have the sizes of the ids.
inline Tensors plan_destinations(const Device& device, const Tensor& expert_ids, int experts,
                                 int ranks, int max_tokens, CallHeader call) {
  const auto [tokens, top_k] = check_pair_integers(device, "expert_ids", expert_ids, kAnyTokens);
  check_range("the number of ranks", ranks, 1, experts);
  check_range("max_tokens_per_rank", max_tokens, 0, (INT32_MAX - ranks) / ranks / top_k);
  check_range("the number of tokens", tokens, 0,
              max_tokens ? max_tokens : (INT32_MAX - 2 * kMaxExperts) / top_k);
  const Destinations to{integers(expert_ids), tokens, top_k, experts, ranks};
  constexpr int kHeaderSize = sizeof(CallHeader) / sizeof(int32_t);
  const Tensor positions = device.empty(with_last(expert_ids.shape(), to.slots()), DataType::INT32),
               row_slots = device.empty({max_tokens ? ranks * max_tokens : to.all_slots() + ranks},
                                        DataType::INT32),
               summary = device.empty({max_tokens ? 1 : kHeaderSize + 2 * ranks}, DataType::INT32);
  PlaceParams place{to, max_tokens, int32s(positions), int32s(row_slots)};
  if (max_tokens == 0) {
    PlanParams plan{{}, to.all_slots(), to.slots(), ranks, place.positions};
    plan.counts = int32s(summary) + kHeaderSize, place.pair_counts = plan.counts + ranks;
    call.tokens = tokens, call.top_k = top_k, call.experts = experts;
    DestinationParams first{to, nullptr, place.pair_counts,
                            static_cast<CallHeader*>(address(summary)), call};
    const Tensor storage =
        device.int32_arrays({{&first.ranks, plan.pairs}, {&plan.scratch, plan.scratch_size()}});
    plan.expert_ids = {first.ranks};
    device.launch(first);
    device.launch(plan);
  }
  if (tokens > 0) device.launch(place);
  return {positions, row_slots, summary};
}

// The map of `positions` [..., slots] into `rows` rows.
inline RowMap slot_map(const Tensor& positions, int rows) {
  const auto [tokens, slots] = check_matrix("positions", positions);
  return {integers(positions), tokens, slots, rows};
}

// Each of `rows` rows stays where it is.
inline RowMap same_rows(int rows) { return {{}, rows, 1, rows}; }

// A message is float32 [rows,words], so that Paddle passes a gradient through it.
class Message {
 public:
  // x of uint8 is FP8, and has scales.
  Message(const Device& device, int hidden, DataType dtype, int top_k)
      : device_(device), hidden_(hidden), dtype_(dtype) {
    const bool is_fp8 = dtype == DataType::UINT8;
    element_ = is_fp8 ? DType::kFloat8E4m3 : kernel_dtype(dtype);
    layout_ = {ceil_div(hidden * size_of(element_), 4), is_fp8 ? ceil_div(hidden, kScaleBlock) : 0,
               top_k};
  }

  // `params` says which rows the tokens get, and holds their ids if they travel.
  Tensor pack(const Tensor& x, const Tensor& scales, const Tensor& weights,
              PackParams params) const {
    const Tensor message =
        device_.empty({params.copy.map.rows, layout_.words()}, DataType::FLOAT32);
    const Tensor wide = weights.dtype() == DataType::FLOAT32
                            ? weights
                            : sum_as(device_, weights.shape(), DataType::FLOAT32, weights);
    SpreadParams& copy = params.copy;
    copy.x = {address(x), element_}, copy.rows = address(message);
    copy.width = hidden_, copy.row_gap = gap();
    params.layout = layout_, params.weights = words(wide);
    params.scales = scales.defined() ? words(scales) : nullptr;
    device_.launch(params);
    return message;
  }

  // Returns x, its scales, the expert ids and float32 weights.
  Tensors unpack(const Tensor& message, int first_expert) const {
    const int rows = checked_rows(message);
    const Tensor x = device_.empty({rows, hidden_}, dtype_),
                 scales = device_.empty({layout_.scales ? rows : 1, std::max(layout_.scales, 1)},
                                        DataType::FLOAT32),
                 ids = device_.empty({rows, layout_.top_k}, DataType::INT32),
                 weights = device_.empty({rows, layout_.top_k}, DataType::FLOAT32);
    SpreadParams copy{{address(message), element_}, same_rows(rows), address(x), hidden_};
    copy.x_gap = gap();
    device_.launch(
        UnpackParams{copy, layout_, words(scales), words(weights), int32s(ids), first_expert});
    return {x, scales, ids, weights};
  }

  // The gradient of pack(): sums each token's rows into tensors like x and like the weights.
  Tensors sum(const Tensor& message, const Tensor& positions, const Tensor& x,
              const Tensor& weights) const {
    CombineParams of_x{{address(message), element_}, slot_map(positions, checked_rows(message))};
    CombineParams of_weights{{words(message) + layout_.weights_at()}, of_x.map};
    of_x.row_gap = gap(), of_weights.row_gap = layout_.words() - layout_.top_k;
    return {combine(device_, x, of_x, {}), combine(device_, weights, of_weights, {})};
  }

 private:
  static uint32_t* words(const Tensor& tensor) { return static_cast<uint32_t*>(address(tensor)); }

  // What follows x in a row, in x's elements.
  int gap() const { return layout_.words() * (4 / size_of(element_)) - hidden_; }

  int checked_rows(const Tensor& message) const {
    check_dtype("the message", message, {DataType::FLOAT32});
    const int rows = check_matrix("the message", message).rows;
    check_shape("the message", message, {rows, layout_.words()}, "[rows, words]");
    return rows;
  }

  const Device& device_;
  int hidden_;
  DataType dtype_;
  DType element_;
  MessageLayout layout_;
};

}  // namespace paddle_moe
