// The whole token-choice layer: score, select, plan, expert GEMMs and combine.
#pragma once

#include <optional>

#include "moe/experts.h"

namespace paddle_moe {

// The tensors that steer the choice of experts. See Selection.
struct Steering {
  const Tensor &selection_bias, &mask, &given_ids;
};

struct Layer {
  Scoring scoring;
  RouteOptions routing;
  RowLimits limits;
  Experts experts;
  SharedExpert shared;  // Its tensors are undefined if the layer has none.

  bool has_shared() const { return shared.matrices.w_in.values.defined(); }

  // Returns y, and unless `only_y` also the logits, the weights and the expert ids.
  Tensors run(const Device& device, const Tensor& x, const Steering& steering, bool only_y,
              ToSave saved = {}) const {
    const Selection selection{routing, steering.selection_bias, steering.mask, steering.given_ids};
    check(device, x, selection);
    const std::optional<DecodeParams> decode = saved.routed ? std::nullopt : for_decode(device, x);
    const bool decode_selects = decode && !experts.weight_on_input;
    if (decode_selects && only_y) return {decode_in_scratch(device, x, selection, *decode)};

    const Tensor logits = scoring.run(device, x, DataType::FLOAT32);
    const Choices choices =
        decode_selects ? selection.allocate(device, logits) : selection.run(device, logits);
    Tensor y;
    if (decode_selects) {
      y = run_decode(device, x, with_routing(*decode, selection.params(logits, choices)));
    } else if (decode) {
      y = decode_choices(device, x, choices, experts, *decode);
    } else {
      y = run_routed(device, {x}, choices, experts, limits, {}, saved,
                     has_shared() ? &shared : nullptr);
    }
    if (only_y) return {y};
    return {y, logits, choices.weights, choices.expert_ids};
  }

 private:
  void check(const Device& device, const Tensor& x, const Selection& selection) const {
    limits.check(device);
    check_floats("x", x);
    const int tokens = check_matrix("x", x).rows;
    // x is checked against the experts first, so that the message blames x and not the router.
    const ExpertMatrix& w_in = experts.w_in;
    if (!w_in.is_quantized()) check_weight_rank("w_in", w_in.values, 3, "[E, H, 2I] or [E, H, I]");
    check_hidden(x, w_in.inputs());
    if (!w_in.is_quantized())
      check_dtype("x", x, {w_in.values.dtype()}, " like the layer's experts");
    scoring.check(device, "the router's weight", x);
    const int count = scoring.weight.dims()[0];
    selection.check(device, tokens, count);
    experts.check(device, x, count);

    const bool has_shared_w_out = shared.matrices.w_out.values.defined();
    if (has_shared() || has_shared_w_out || shared.gate.defined()) {
      if (!has_shared() || !has_shared_w_out) refuse("a shared expert needs both w_in and w_out");
      shared.check(device, x);
    }
  }

  // Empty unless the call suits the decode kernels.
  std::optional<DecodeParams> for_decode(const Device& device, const Tensor& x) const {
    if (limits.capacity_factor > 0) return {};
    DecodeParams params = decode_params(x, routing.top_k, experts);
    if (has_shared()) {
      if (shared.matrices.w_in.format != experts.w_in.format) return {};
      params.shared = shared.matrices.for_decode(1);
      params.shared_gate = floats(shared.gate);
    }
    return suits_decode(device, params, experts) ? std::optional(params) : std::nullopt;
  }

  // Decode's first launch selects, and its second reads what that has written.
  static DecodeParams with_routing(DecodeParams params, const RouteParams& route) {
    params.route = route;
    params.expert_ids = {route.expert_ids};
    params.weights = {route.weights};
    return params;
  }

  // The routing shares decode's scratch, since each allocation costs the host about 1 µs.
  Tensor decode_in_scratch(const Device& device, const Tensor& x, const Selection& selection,
                           DecodeParams decode) const {
    const int tokens = decode.tokens, count = decode.routed.experts, pairs = tokens * decode.top_k;
    const size_t decode_bytes = scratch_bytes(decode, device.target());
    const auto scratch =
        device.scratch(decode_bytes + (tokens * count + 2 * pairs) * sizeof(float));
    decode.scratch = scratch->ptr();
    float* logits = static_cast<float*>(decode.scratch) + decode_bytes / sizeof(float);
    float* weights = logits + tokens * count;
    scoring.run(device, x, MutableFloats{logits});
    const RouteParams route = selection.params({logits}, tokens, count, weights,
                                               reinterpret_cast<int32_t*>(weights + pairs));
    return run_decode(device, x, with_routing(decode, route));
  }
};

}  // namespace paddle_moe
