// The whole token-choice layer, for the ops `layer`, `trainable_layer` and `quantized_layer`.
// int options:   activation, the shared expert's activation, route's six, and whether a direct
//                call wants only y
// float options: route's scale, capacity factor (0: drop nothing)
#pragma once

#include <optional>

#include "ops/support/experts.h"
#include "ops/support/register.h"

namespace paddle_moe {

struct Layer {
  Tensor router_weight, w_in, w_out;
  OptionalTensor router_bias, b_in, b_out, shared_w_in, shared_w_out, shared_gate;
  const IntOptions& ints;
  const FloatOptions& reals;
  Quantization quantization = {}, shared_quantization = {};

  static RouteOptions routing(const IntOptions& ints, const FloatOptions& reals) {
    return route_options(options_from(ints, 2), reals);
  }

  // Of run()'s results.
  static std::vector<Shape> shapes(const Shape& x, const Shape& router_weight,
                                   const IntOptions& ints, const FloatOptions& reals) {
    const Shape choices = with_last(x, routing(ints, reals).top_k);
    return {x, with_last(x, axis(router_weight, 0)), choices, choices};
  }

  static std::vector<DataType> dtypes(DataType x) {
    return {x, DataType::FLOAT32, DataType::FLOAT32, DataType::INT32};
  }

  Scoring scoring() const { return {router_weight, router_bias}; }
  FeedForward experts() const {
    return {w_in, w_out, b_in, b_out, activation_option(ints, 0, reals, 2), quantization};
  }
  bool wants_only_y() const { return option(ints, 8, 0) != 0; }
  RowLimits limits() const { return {option(reals, 1, 0.f)}; }
  SharedExpert shared() const {
    return {*shared_w_in, *shared_w_out, shared_gate, activation_option(ints, 1, reals, 4),
            shared_quantization};
  }

  // Returns y, logits, weights and expert ids. If given, the last two get the pre-activations.
  std::vector<Tensor> run(const Tensor& x, const OptionalTensor& selection_bias,
                          const OptionalTensor& mask, Tensor* kept, Tensor* shared_kept) const {
    const Device device("x", x);
    check_floats("x", x);
    const int tokens = check_matrix("x", x).rows;
    if (experts().is_quantized()) {
      check_hidden(x, quantization.hidden);
    } else {
      check_weight_rank("w_in", w_in, 3, "[E, H, 2I] or [E, H, I]");
      check_hidden(x, w_in.dims()[1]);
      check_dtype("x", x, {w_in.dtype()}, " like the layer's experts");
    }
    const Selection selection{routing(ints, reals), selection_bias, mask};
    scoring().check(device, "the router's weight", x);
    selection.check(device, tokens, router_weight.dims()[0]);
    experts().check(device, x, router_weight.dims()[0]);

    if (shared_w_in || shared_w_out || shared_gate) {
      if (!shared_w_in || !shared_w_out) refuse("a shared expert needs both w_in and w_out");
      shared().check(device, x);
    }

    const std::optional<DecodeParams> decode =
        kept || shared_kept ? std::nullopt : decode_params(device, x, selection);
    if (decode && wants_only_y())
      return {decode_in_scratch(device, x, selection, *decode), {}, {}, {}};

    const Tensor logits = scoring().run(device, x, DataType::FLOAT32);
    const Choices choices =
        decode ? selection.allocate(device, logits) : selection.run(device, logits);
    Tensor y;
    if (decode) {
      y = run_decode(device, x, selecting(*decode, selection.params(logits, choices)));
    } else {
      const Addend addend = shared_w_in ? shared().run(device, x, shared_kept) : Addend{};
      y = run_experts(device, x, choices, experts(), limits(), addend, kept);
    }
    if (wants_only_y()) return {y, {}, {}, {}};
    return {y, logits, choices.weights, choices.expert_ids};
  }

  // If the call suits the decode path.
  std::optional<DecodeParams> decode_params(const Device& device, const Tensor& x,
                                            const Selection& selection) const {
    if (limits().capacity_factor > 0) return {};
    DecodeParams params = for_decode(x, selection.options.top_k, experts());
    if (shared_w_in) {
      if (shared_quantization.format != quantization.format) return {};
      params.shared = for_decode(shared().matrices(), 1);
      params.shared_gate = floats(shared_gate);
    }
    return suits_decode(device, params) ? std::optional(params) : std::nullopt;
  }

  // The routing shares decode's scratch, since each allocation costs the host about 1 µs.
  Tensor decode_in_scratch(const Device& device, const Tensor& x, const Selection& selection,
                           DecodeParams decode) const {
    const int tokens = decode.tokens, experts = decode.routed.experts,
              pairs = tokens * decode.top_k;
    const size_t decode_bytes = decode_scratch_bytes(device, decode);
    const auto scratch =
        device.scratch(decode_bytes + (tokens * experts + 2 * pairs) * sizeof(float));
    decode.scratch = scratch->ptr();
    float* logits = static_cast<float*>(decode.scratch) + decode_bytes / sizeof(float);
    float* weights = logits + tokens * experts;
    scoring().run(device, x, MutableFloats{logits});
    const RouteParams route = selection.params({logits}, tokens, experts, weights,
                                               reinterpret_cast<int32_t*>(weights + pairs));
    return run_decode(device, x, selecting(decode, route));
  }
};

}  // namespace paddle_moe
