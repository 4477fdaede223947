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

inline DecodeParams decode_params(const Tensor& x, const Choices& choices,
                                  const FeedForward& experts) {
  return {floats(x),
          nullptr,
          every_token(x).rows,
          experts.hidden(),
          static_cast<int>(last_size(choices.expert_ids)),
          experts.format(),
          integers(choices.expert_ids),
          floats(choices.weights),
          {},
          for_decode(experts, experts.stack())};
}

// Returns y, or an undefined tensor if the call does not suit the path.
inline Tensor try_decode(const Device& device, const Tensor& x, DecodeParams params) {
#ifdef PADDLE_MOE_WITH_CUDA
  if (device.is_gpu() && params.tokens > 0 && suits(params, device.gpu())) {
    Tensor y = device.empty(x.shape(), x.dtype());
    const auto scratch = device.scratch(scratch_bytes(params, device.gpu()));
    params.y = y.data(), params.scratch = scratch->ptr();
    check(run(params, device.gpu()));
    return y;
  }
#endif
  return {};
}

}  // namespace paddle_moe
