// Fits our typed functions to the signatures that Paddle's registry holds. PD_KERNEL and its kin do
// the same, but their templates double with each optional input, which takes minutes to compile.
//
// A function's arguments are the op's inputs, or their shapes or dtypes, and then perhaps its
// options.
#pragma once

#include <type_traits>
#include <utility>

#include "ops/support/allocation.h"

namespace paddle_moe {

using IntOptions = std::vector<int>;
using FloatOptions = std::vector<float>;

inline bool is_given(const Tensor& tensor) { return tensor.initialized(); }
inline bool is_given(const Shape& shape) { return !shape.empty(); }
inline bool is_given(DataType dtype) { return dtype != DataType::UNDEFINED; }

template <class Argument, class Inputs>
decltype(auto) argument_at(size_t place, Inputs& inputs, const std::vector<paddle::any>& options) {
  if constexpr (std::is_same_v<Argument, IntOptions> || std::is_same_v<Argument, FloatOptions>) {
    return paddle::any_cast<const Argument&>(options.at(std::is_same_v<Argument, FloatOptions>));
  } else if constexpr (std::is_same_v<Argument, typename Inputs::value_type>) {
    return inputs.at(place);
  } else {
    return is_given(inputs.at(place)) ? Argument(inputs[place]) : Argument();
  }
}

template <class Result, class... Arguments, class Inputs, size_t... kPlace>
Result call_with(Result (*function)(Arguments...), Inputs& inputs,
                 const std::vector<paddle::any>& options, std::index_sequence<kPlace...>) {
  return function(argument_at<std::decay_t<Arguments>>(kPlace, inputs, options)...);
}

template <class Result, class... Arguments, class Inputs>
Result call_with(Result (*function)(Arguments...), Inputs& inputs,
                 const std::vector<paddle::any>& options) {
  return call_with(function, inputs, options, std::index_sequence_for<Arguments...>{});
}

// Paddle brings its outputs. A direct call brings none, and takes a result that nothing else holds.
inline void hand_over(Tensor result, Tensor* output) {
  if (!output->defined() && result.impl().use_count() <= 1) {
    *output = std::move(result);
    return;
  }
  if (!output->defined()) *output = blank_tensor();
  paddle::AssignTensorImpl(result, output);
}

template <auto kFunction>
void as_kernel(paddle::CustomOpKernelContext* context) {
  const auto call = [&] {
    return call_with(kFunction, *context->AllMutableInput(), context->Attrs());
  };
  if constexpr (std::is_void_v<decltype(call())>) {
    call();
  } else {
    std::vector<Tensor> results = call();
    const std::vector<Tensor*>& outputs = *context->AllMutablePlainOutput();
    for (size_t i = 0; i < outputs.size(); ++i) hand_over(std::move(results.at(i)), outputs[i]);
  }
}

// `Fact` is a shape or a dtype. No op has a list of tensors as an input.
template <auto kFunction, class Fact>
std::vector<Fact> as_inference(const std::vector<Fact>& inputs,
                               const std::vector<std::vector<Fact>>&,
                               const std::vector<paddle::any>& options) {
  return call_with(kFunction, inputs, options);
}

}  // namespace paddle_moe
