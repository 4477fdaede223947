// What the trainable ops share. Each is its namesake with a gradient op, and differs in two ways
// that Paddle forces. A gradient op cannot see that an input is frozen, so the caller says which
// are. And it cannot have an optional output, nor under Paddle 2.6's `recompute` an optional input,
// so the caller passes a one-element stand-in for what it leaves out. Both kinds of input get a
// one-element gradient that means nothing.
//
// int options: the absent inputs and the frozen ones, a bit each; recompute; then the namesake's
#pragma once

#include "ops/support/combine.h"
#include "ops/support/register.h"

namespace paddle_moe {

class Training {
 public:
  explicit Training(const IntOptions& ints)
      : own(options_from(ints, 3)),
        absent_(option(ints, 0, 0)),
        frozen_(option(ints, 1, 0)),
        recompute_(option(ints, 2, 0)) {}

  // `input` counts from 0, in the op's order.
  OptionalTensor given(int input, const Tensor& tensor) const {
    return absent_ >> input & 1 ? OptionalTensor() : OptionalTensor(tensor);
  }

  bool wants(int input) const { return !((absent_ | frozen_) >> input & 1); }

  // Where the forward puts a pre-activation, and what the backward gets of it.
  Tensor* keep_in(Tensor* z) const { return recompute_ ? nullptr : z; }
  Tensor kept(const Tensor& z) const { return recompute_ ? Tensor() : z; }

  const IntOptions own;

 private:
  int absent_, frozen_;
  bool recompute_;
};

// Each tensor, or if it is undefined a stand-in of its partner's dtype.
inline std::vector<Tensor> or_stand_ins(const Device& device,
                                        std::initializer_list<std::pair<Tensor, Tensor>> pairs) {
  std::vector<Tensor> tensors;
  for (const auto& [tensor, like] : pairs)
    tensors.push_back(tensor.defined() ? tensor : device.empty({1}, like.dtype()));
  return tensors;
}

}  // namespace paddle_moe
