// The decode path, which replaces every step after "score" when there are few tokens.
#pragma once

#include "kernels/decode/decode.h"
#include "ops/support/feed_forward.h"

namespace paddle_moe {

inline DecodeExperts for_decode(const FeedForward& matrices, int experts) {
  return {experts,
          matrices.inner(),
          matrices.activation,
          floats(matrices.w_in),
          floats(matrices.w_out),
          floats(matrices.b_in),
          floats(matrices.b_out),
          matrices.in_scales(),
          matrices.out_scales()};
}

// Without the routing.
inline DecodeParams for_decode(const Tensor& x, int top_k, const FeedForward& experts) {
  DecodeParams params{floats(x),        nullptr, every_token(x).rows,
                      experts.hidden(), top_k,   experts.format()};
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
#ifdef PADDLE_MOE_WITH_CUDA
  return device.is_gpu() && params.tokens > 0 && suits(params, device.gpu());
#else
  return false;
#endif
}

// Only for a call that suits the path.
inline size_t decode_scratch_bytes(const Device& device, const DecodeParams& params) {
#ifdef PADDLE_MOE_WITH_CUDA
  return scratch_bytes(params, device.gpu());
#else
  return 0;
#endif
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
#ifdef PADDLE_MOE_WITH_CUDA
  check(run(params, device.gpu()));
#endif
  return y;
}

}  // namespace paddle_moe
