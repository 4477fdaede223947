// Registers a trainable variant's backward a second time, as the ordinary op `<name>_backward`. It
// writes the matrices' gradients to their float32 main_grad:
//
//   constexpr NameList kMatrices{"w"};
//   Tensors backward(const GradInputs<Tensor>& in, const Options& options,
//                    const Inputs<Request>& wants);
//   MOE_GRAD_OP_WITH_MAIN_GRAD(name, x, w);
//
// A gradient op gets only what the forward saw, and a trainer may replace main_grad after that. So
// Python calls this op from a PyLayer. It has the gradient op's inputs, with GRAD(y) as an optional
// `d_y`, and then an optional `main_w` for each matrix. The option `overwritten` has a bit for each
// input whose main_grad holds nothing yet.
#pragma once

#include "binding/signature.h"

namespace paddle_moe {

inline std::vector<std::string> backward_input_names(const NameList& inputs,
                                                     const NameList& matrices) {
  std::vector<std::string> names = inputs.for_paddle();
  for (int place = 0; place < inputs.size; ++place) {
    if (inputs.is_marked(place, "GRAD("))
      names[place] = paddle::Optional("d_" + names[place].substr(0, names[place].find('@')));
  }
  for (const std::string& matrix : matrices.for_paddle())
    names.push_back(paddle::Optional("main_" + matrix));
  return names;
}

inline std::vector<std::string> backward_output_names(const NameList& gradients) {
  std::vector<std::string> names = gradients.for_paddle();
  for (std::string& name : names) name = "d_" + name;
  return names;
}

template <template <class> class Inputs, class GradInputs, class Options, class Backward>
void run_with_main_grad(paddle::CustomOpKernelContext* context, Backward backward,
                        const NameList& matrices, const NameList& outputs) {
  const Options options(context->Attrs());
  const Tensors& tensors = *context->AllMutableInput();
  const auto wants = by_name<Inputs<Request>>([&](int place) {
    Request request(!((options.absent | options.frozen) >> place & 1));
    const std::string_view name = Inputs<bool>::kNames.entries[place];
    const int matrix = matrices.find(name);
    if (!request || matrix < 0 || !tensors.at(GradInputs::kNames.size + matrix).initialized())
      return request;
    request.main_grad = &tensors[GradInputs::kNames.size + matrix];
    request.adds = !(options.overwritten >> place & 1);
    const Tensor& weight = tensors[GradInputs::kNames.find(name)];
    const std::string label = "the main_grad of " + std::string(name);
    Device("its weight", weight).check_here(label.c_str(), *request.main_grad);
    check_dtype(label.c_str(), *request.main_grad, {DataType::FLOAT32});
    check_shape(label.c_str(), *request.main_grad, weight.shape(), "of its weight");
    return request;
  });
  const auto in = named_tensors<GradInputs, Inputs<Tensor>>(context, options);
  Tensors gradients = backward(in, options, wants);
  for (int matrix = 0; matrix < matrices.size; ++matrix) {
    if (tensors[GradInputs::kNames.size + matrix].initialized())
      gradients.at(outputs.find(matrices.entries[matrix])) = Tensor();
  }
  add_stand_ins(tensors, in.kNames, &gradients, outputs);
  set_outputs(context, std::move(gradients));
}

}  // namespace paddle_moe

// It runs only in eager mode, so it infers no shapes.
#define MOE_GRAD_OP_WITH_MAIN_GRAD(name, ...)                                                     \
  MOE_GRAD_OP(name, __VA_ARGS__);                                                                 \
  const auto backward_op = Registration{                                                          \
      #name "_backward", backward_input_names(GradInputs<bool>::kNames, kMatrices),               \
      backward_output_names(NameList(#__VA_ARGS__)), [](paddle::CustomOpKernelContext* context) { \
        static constexpr NameList kOutputs{#__VA_ARGS__};                                         \
        run_with_main_grad<Inputs, GradInputs<Tensor>, Options>(context, backward, kMatrices,     \
                                                                kOutputs);                        \
      }}.add()
