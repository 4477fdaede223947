// The steps "score" and "select", for the ops that run them alone and for the whole layer.
#pragma once

#include <cmath>

#include "kernels/gemm/gemm.h"
#include "kernels/routing/route.h"
#include "kernels/routing/score.h"
#include "ops/support/plan.h"

namespace paddle_moe {

// A mask of floats is not taken: in an additive one, zero marks the real tokens.
inline bool is_bool_or_integer(DataType dtype) {
  constexpr DataType kDtypes[] = {DataType::BOOL,   DataType::INT8,   DataType::INT16,
                                  DataType::INT32,  DataType::INT64,  DataType::UINT8,
                                  DataType::UINT16, DataType::UINT32, DataType::UINT64};
  return std::count(std::begin(kDtypes), std::end(kDtypes), dtype);
}

inline void check_mask(const Device& device, const OptionalTensor& mask, int tokens) {
  if (!mask) return;
  device.check_here("mask", *mask);
  if (!is_bool_or_integer(mask->dtype())) {
    refuse("mask must be bool or an integer type, got ", phi::DataTypeToString(mask->dtype()));
  }
  if (mask->numel() != tokens) {
    refuse("mask must have an entry for each of the ", tokens, " tokens, got shape ",
           text(mask->shape()));
  }
}

inline Mask mask_data(const OptionalTensor& mask) {
  if (!mask || mask->numel() == 0) return {};
  return {mask->data(), static_cast<int>(phi::SizeOf(mask->dtype()))};
}

// The rows of a dense product on x [..., H].
inline Segments every_token(const Tensor& x) {
  return {nullptr, nullptr, 1, static_cast<int>(x.numel() / last_size(x))};
}

// x [..., H] · weight [E,H]ᵀ + bias [E].
struct Scoring {
  const Tensor& weight;
  const OptionalTensor& bias;

  void check(const Device& device, const char* name, const Tensor& x) const {
    device.check_here(name, weight);
    check_dtype(name, weight, {x.dtype(), DataType::FLOAT32});
    check_weight_rank(name, weight, 2, "[E, H]");
    check_shape(name, weight, {weight.dims()[0], last_size(x)}, "[E, H]");
    if (!bias) return;
    device.check_here("the router's bias", *bias);
    check_floats("the router's bias", *bias);
    check_shape("the router's bias", *bias, {weight.dims()[0]}, "[E]");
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

// int options:   top_k, sigmoid, renormalize, num_groups, top_groups, rate groups by their best
// float options: scale
inline RouteOptions route_options(const std::vector<int>& ints, const std::vector<float>& reals) {
  return {option(ints, 0, 1), option(ints, 1, 0) != 0, option(ints, 2, 0) != 0, option(ints, 3, 1),
          option(ints, 4, 1), option(ints, 5, 0) == 0, option(reals, 0, 1.f)};
}

struct Choices {
  Tensor weights, expert_ids;  // [..., K]
};

struct Selection {
  RouteOptions options;
  const OptionalTensor& selection_bias;
  const OptionalTensor& mask;

  void check(const Device& device, int tokens, int experts) const {
    check_range("the number of experts", experts, 1, kMaxExperts);
    check_range("top_k", options.top_k, 1, std::min(experts, kMaxChoices));
    check_pairs(tokens, options.top_k);
    if (options.num_groups < 1 || experts % options.num_groups != 0) {
      refuse("num_groups must divide the ", experts, " experts, got ", options.num_groups);
    }
    check_range("top_groups", options.top_groups, 1, options.num_groups);
    const int kept = experts / options.num_groups * options.top_groups;
    if (options.top_k > kept) {
      refuse("top_k must be at most the ", kept, " experts that top_groups = ", options.top_groups,
             " keeps, got ", options.top_k);
    }
    if (!std::isfinite(options.scale)) refuse("scale must be finite, got ", options.scale);
    if (selection_bias) {
      device.check_here("selection_bias", *selection_bias);
      check_floats("selection_bias", *selection_bias);
      check_selection_bias_shape(*selection_bias, experts);
    }
    check_mask(device, mask, tokens);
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
    return {logits, floats(selection_bias), mask_data(mask), weights, ids, tokens, experts,
            options};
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
