// The steps "score" and "select", and checks of tensors with an entry for each pair or token.
#pragma once

#include <cmath>

#include "binding/device.h"
#include "kernels/gemm/gemm.h"
#include "kernels/routing/route.h"
#include "kernels/routing/score.h"

namespace paddle_moe {

inline void check_pairs(int64_t tokens, int64_t top_k) {
  if (tokens * top_k > INT32_MAX) {
    refuse("tokens × choices must be below 2^31, got ", tokens, " × ", top_k, ": split the batch");
  }
}

constexpr int kAnyTokens = -1;

// Checks integers [..., K], and returns T and K.
inline Matrix check_pair_integers(const Device& device, const char* name, const Tensor& tensor,
                                  int tokens, int most_choices = kMaxChoices) {
  device.check_here(name, tensor);
  check_integers(name, tensor);
  const Matrix pairs = check_matrix(name, tensor);
  if (tokens != kAnyTokens && pairs.rows != tokens) {
    refuse(name, " must have shape [T, K] with T = ", tokens, ", the number of tokens, got ",
           text(tensor.shape()));
  }
  if (pairs.width > most_choices) {
    refuse("K, the last axis of ", name, ", must be from 1 to ", most_choices, ", got ",
           pairs.width);
  }
  check_pairs(pairs.rows, pairs.width);
  return pairs;
}

inline void check_pair_weights(const Device& device, const char* name, const Tensor& tensor,
                               const Shape& shape) {
  device.check_here(name, tensor);
  check_floats(name, tensor);
  check_shape(name, tensor, shape, "[T, K]");
}

// ERNIE stores its selection bias as [1, E].
inline void check_selection_bias_shape(const Tensor& bias, int experts) {
  if (!has_shape(bias, {1, experts})) check_shape("selection_bias", bias, {experts}, "[E]");
}

// A mask of floats is refused, because in an additive mask zero marks the real tokens.
inline bool is_bool_or_integer(DataType dtype) {
  constexpr DataType kDtypes[] = {DataType::BOOL,   DataType::INT8,   DataType::INT16,
                                  DataType::INT32,  DataType::INT64,  DataType::UINT8,
                                  DataType::UINT16, DataType::UINT32, DataType::UINT64};
  return std::count(std::begin(kDtypes), std::end(kDtypes), dtype);
}

inline void check_mask(const Device& device, const Tensor& mask, int tokens) {
  if (!mask.defined()) return;
  device.check_here("mask", mask);
  if (!is_bool_or_integer(mask.dtype())) {
    refuse("mask must be bool or an integer type, got ", phi::DataTypeToString(mask.dtype()));
  }
  if (mask.numel() != tokens) {
    refuse("mask must have an entry for each of the ", tokens, " tokens, got shape ",
           text(mask.shape()));
  }
}

inline Mask mask_data(const Tensor& mask) {
  if (!mask.defined() || mask.numel() == 0) return {};
  return {mask.data(), static_cast<int>(phi::SizeOf(mask.dtype()))};
}

// The rows of a dense GEMM on x [..., H].
inline Segments every_token(const Tensor& x) {
  return {nullptr, nullptr, 1, static_cast<int>(x.numel() / last_size(x))};
}

// x [..., H] · weight [E,H]ᵀ + bias [E].
struct Scoring {
  const Tensor& weight;
  const Tensor& bias = kAbsent;

  void check(const Device& device, const char* name, const Tensor& x) const {
    device.check_here(name, weight);
    check_dtype(name, weight, {x.dtype(), DataType::FLOAT32});
    check_weight_rank(name, weight, 2, "[E, H]");
    check_shape(name, weight, {weight.dims()[0], last_size(x)}, "[E, H]");
    if (!bias.defined()) return;
    device.check_here("the router's bias", bias);
    check_floats("the router's bias", bias);
    check_shape("the router's bias", bias, {weight.dims()[0]}, "[E]");
  }

  void run(const Device& device, const Tensor& x, MutableFloats logits) const {
    const auto [tokens, hidden] = check_matrix("x", x);
    const int experts = weight.dims()[0];
    ScoreParams score{floats(x), floats(weight), floats(bias), logits,
                      nullptr,   tokens,         hidden,       experts};
    const auto scratch = device.provide_scratch(&score);
    device.launch(score);
  }

  Tensor run(const Device& device, const Tensor& x, DataType dtype) const {
    Tensor logits = device.empty(with_last(x.shape(), weight.dims()[0]), dtype);
    if (x.numel() > 0) run(device, x, writable(logits));
    return logits;
  }
};

// The score of each expert is its weight, with no groups and no scale.
constexpr RouteOptions plain_routing(ScoreFunction function, int top_k = 1) {
  return {top_k, function, false, 1, 1, true, 1.f};
}

constexpr RouteOptions kPlainSoftmax = plain_routing(ScoreFunction::kSoftmax);
constexpr RouteOptions kPlainSigmoid = plain_routing(ScoreFunction::kSigmoid);

struct Choices {
  Tensor weights, expert_ids;  // [..., K]
};

struct Selection {
  RouteOptions options;
  const Tensor& selection_bias = kAbsent;
  const Tensor& mask = kAbsent;
  const Tensor& given_ids = kAbsent;

  void check(const Device& device, int tokens, int experts) const {
    check_range("the number of experts", experts, 1, kMaxExperts);
    check_range("top_k", options.top_k, 1, std::min(experts, kMaxChoices));
    check_pairs(tokens, options.top_k);
    if (options.num_groups < 1 || experts % options.num_groups != 0) {
      refuse("num_groups must divide the ", experts, " experts, got ", options.num_groups);
    }
    check_range("top_groups", options.top_groups, 1, options.num_groups);
    const int allowed = experts / options.num_groups * options.top_groups;
    if (options.top_k > allowed) {
      refuse("top_k must be at most the ", allowed,
             " experts that top_groups = ", options.top_groups, " keeps, got ", options.top_k);
    }
    if (!std::isfinite(options.scale)) refuse("scale must be finite, got ", options.scale);
    if (selection_bias.defined()) {
      device.check_here("selection_bias", selection_bias);
      check_floats("selection_bias", selection_bias);
      check_selection_bias_shape(selection_bias, experts);
    }
    check_mask(device, mask, tokens);
    if (given_ids.defined() &&
        check_pair_integers(device, "expert_ids", given_ids, tokens).width != options.top_k) {
      refuse("expert_ids must have shape [..., K] with K = top_k = ", options.top_k, ", got ",
             text(given_ids.shape()));
    }
  }

  Choices check_and_run(const Device& device, const Tensor& logits) const {
    check_floats("logits", logits);
    const auto [tokens, experts] = check_matrix("logits", logits);
    check(device, tokens, experts);
    return run(device, logits);
  }

  Choices allocate(const Device& device, const Tensor& logits) const {
    const Shape shape = with_last(logits.shape(), options.top_k);
    return {device.empty(shape, DataType::FLOAT32), device.empty(shape, DataType::INT32)};
  }

  RouteParams params(Floats logits, int tokens, int experts, float* weights, int32_t* ids) const {
    return {logits,
            floats(selection_bias),
            mask_data(mask),
            weights,
            ids,
            tokens,
            experts,
            options,
            given_ids.defined() ? integers(given_ids) : Integers{}};
  }

  RouteParams params(const Tensor& logits, const Choices& choices) const {
    const auto [tokens, experts] = check_matrix("logits", logits);
    return params(floats(logits), tokens, experts, float32s(choices.weights),
                  int32s(choices.expert_ids));
  }

  Choices run(const Device& device, const Tensor& logits) const {
    const Choices choices = allocate(device, logits);
    if (logits.numel() > 0) device.launch(params(logits, choices));
    return choices;
  }
};

}  // namespace paddle_moe
