// The decode path, which replaces every step after "score" when there are few tokens.
#pragma once

#include "kernels/decode/decode.h"
#include "ops/support/feed_forward.h"

namespace paddle_moe {

inline DecodeExperts for_decode(const FeedForward& matrices, int experts) {
  return {experts,
          matrices.inner(),
          matrices.activation,
          matrices.in_weights(),
          matrices.out_weights(),
          floats(matrices.b_in),
          floats(matrices.b_out)};
}

// Without the routing.
inline DecodeParams for_decode(const Tensor& x, int top_k, const FeedForward& experts) {
  DecodeParams params{floats(x), nullptr, every_token(x).rows, experts.hidden(), top_k};
  params.routed = for_decode(experts, experts.stack());
  return params;
}

// With the routing that `route` is to write.
inline DecodeParams selecting(DecodeParams params, const RouteParams& route) {
  params.route = route;
  params.expert_ids = {route.expert_ids};
  params.weights = {route.weights};
  return params;
}

inline bool suits_decode(const Device& device, const DecodeParams& params) {
  return suits(params, device.target());
}

inline size_t decode_scratch_bytes(const Device& device, const DecodeParams& params) {
  return scratch_bytes(params, device.target());
}

// Returns y. It allocates the scratch, unless that is given.
inline Tensor run_decode(const Device& device, const Tensor& x, DecodeParams params) {
  Tensor y = device.empty(x.shape(), x.dtype());
  params.y = y.data();
  phi::Allocator::AllocationPtr scratch;
  if (!params.scratch) {
    scratch = device.scratch(decode_scratch_bytes(device, params));
    params.scratch = scratch->ptr();
  }
  check(run(params, device.target()));
  return y;
}

}  // namespace paddle_moe
