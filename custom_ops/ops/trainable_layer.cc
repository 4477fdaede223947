// layer.cc with one gradient op, which takes the gradients of y and of the logits and sums x's own.
// Its two further outputs are the pre-activations of the routed and the shared experts.
#include "ops/support/experts_grad.h"
#include "ops/support/layer.h"

namespace paddle_moe::trainable_layer {

enum Input {
  kX,
  kRouterWeight,
  kWIn,
  kWOut,
  kRouterBias,
  kSelectionBias,
  kMask,
  kBIn,
  kBOut,
  kSharedWIn,
  kSharedWOut,
  kSharedGate
};

Layer layer_of(const Training& training, const Tensor& router_weight, const Tensor& w_in,
               const Tensor& w_out, const Tensor& router_bias, const Tensor& b_in,
               const Tensor& b_out, const Tensor& shared_w_in, const Tensor& shared_w_out,
               const Tensor& shared_gate, const FloatOptions& reals) {
  return {router_weight,
          w_in,
          w_out,
          training.given(kRouterBias, router_bias),
          training.given(kBIn, b_in),
          training.given(kBOut, b_out),
          training.given(kSharedWIn, shared_w_in),
          training.given(kSharedWOut, shared_w_out),
          training.given(kSharedGate, shared_gate),
          training.own,
          reals};
}

std::vector<Tensor> forward(const Tensor& x, const Tensor& router_weight, const Tensor& w_in,
                            const Tensor& w_out, const Tensor& router_bias,
                            const OptionalTensor& selection_bias, const OptionalTensor& mask,
                            const Tensor& b_in, const Tensor& b_out, const Tensor& shared_w_in,
                            const Tensor& shared_w_out, const Tensor& shared_gate,
                            const IntOptions& ints, const FloatOptions& reals) {
  const Training training(ints);
  const Layer layer = layer_of(training, router_weight, w_in, w_out, router_bias, b_in, b_out,
                               shared_w_in, shared_w_out, shared_gate, reals);
  Tensor z, shared_z;
  std::vector<Tensor> outputs =
      layer.run(x, selection_bias, mask, training.keep_in(&z), training.keep_in(&shared_z));
  outputs.push_back(or_one_row(z, x, w_in));
  outputs.push_back(or_one_row(shared_z, x, shared_w_in));
  return outputs;
}

std::vector<Tensor> backward(const Tensor& x, const Tensor& router_weight, const Tensor& w_in,
                             const Tensor& w_out, const Tensor& router_bias, const Tensor& b_in,
                             const Tensor& b_out, const Tensor& shared_w_in,
                             const Tensor& shared_w_out, const Tensor& shared_gate,
                             const Tensor& logits, const Tensor& weights, const Tensor& expert_ids,
                             const Tensor& z, const Tensor& shared_z, const Tensor& given_dy,
                             const Tensor& given_dlogits, const IntOptions& ints,
                             const FloatOptions& reals) {
  const Training training(ints);
  const Layer layer = layer_of(training, router_weight, w_in, w_out, router_bias, b_in, b_out,
                               shared_w_in, shared_w_out, shared_gate, reals);
  const Device device("x", x);
  // In eager mode, an output that the loss did not use has no gradient.
  const Tensor dy = given_dy.initialized() ? given_dy : sum_as(device, x.shape(), x.dtype(), {});
  check_gradient(device, dy, x.shape(), x.dtype());
  const Tensor addend = given_dlogits.initialized() ? given_dlogits : Tensor();
  if (addend.defined()) check_gradient(device, addend, logits.shape(), logits.dtype());
  const bool wants_x = training.wants(kX);
  const bool wants_logits = wants_x || training.wants(kRouterWeight) || training.wants(kRouterBias);

  ExpertGradients shared;
  if (layer.shared_w_in) {
    shared = shared_gradients(device, layer.shared(), x, dy, training.kept(shared_z),
                              {wants_x, training.wants(kSharedGate), training.wants(kSharedWIn),
                               training.wants(kSharedWOut)});
  }
  RoutedBackward routed(device, x, dy, {weights, expert_ids}, layer.experts(), training.kept(z),
                        layer.limits(),
                        {wants_x, wants_logits, training.wants(kWIn), training.wants(kWOut),
                         training.wants(kBIn), training.wants(kBOut)});
  ScoringGradients router;
  if (wants_logits) {
    const Tensor dlogits =
        logits_gradient(device, logits, expert_ids, routed.grads.weights,
                        Layer::routing(training.own, reals), router_weight.dtype(), addend);
    router = scoring_gradients(device, layer.scoring(), x, dlogits, wants_x,
                               training.wants(kRouterWeight), training.wants(kRouterBias));
  }
  routed.finish(shared.x.defined() ? sum_as(device, x.shape(), x.dtype(), router.x, shared.x)
                                   : router.x);
  const ExpertGradients& d = routed.grads;
  return or_stand_ins(device, {{d.x, x},
                               {router.weight, router_weight},
                               {d.w_in, w_in},
                               {d.w_out, w_out},
                               {router.bias, router_bias},
                               {d.b_in, b_in},
                               {d.b_out, b_out},
                               {shared.w_in, shared_w_in},
                               {shared.w_out, shared_w_out},
                               {shared.weights, shared_gate}});
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape& router_weight, const Shape& w_in,
                                const Shape&, const Shape&, const OptionalShape&,
                                const OptionalShape&, const Shape&, const Shape&,
                                const Shape& shared_w_in, const Shape&, const Shape&,
                                const IntOptions& ints, const FloatOptions& reals) {
  std::vector<Shape> shapes = Layer::shapes(x, router_weight, Training(ints).own, reals);
  shapes.insert(shapes.end(), {kept_shape(w_in), kept_shape(shared_w_in)});
  return shapes;
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&,
                                   const DataType&, const DataType&, const OptionalDataType&,
                                   const OptionalDataType&, const DataType&, const DataType&,
                                   const DataType&, const DataType&, const DataType&) {
  std::vector<DataType> dtypes = Layer::dtypes(x);
  dtypes.insert(dtypes.end(), {x, x});
  return dtypes;
}

}  // namespace paddle_moe::trainable_layer

PADDLE_MOE_OP(trainable_layer)
    .Inputs({"x", "router_weight", "w_in", "w_out", "router_bias",
             paddle::Optional("selection_bias"), paddle::Optional("mask"), "b_in", "b_out",
             "shared_w_in", "shared_w_out", "shared_gate"})
    .Outputs({"y", "logits", "weights", "expert_ids", "z", "shared_z"});
PADDLE_MOE_GRAD_OP(trainable_layer)
    .Inputs({"x", "router_weight", "w_in", "w_out", "router_bias", "b_in", "b_out", "shared_w_in",
             "shared_w_out", "shared_gate", "logits", "weights", "expert_ids", "z", "shared_z",
             paddle::Grad("y"), paddle::Grad("logits")})
    .Outputs(paddle_moe::gradients_of({"x", "router_weight", "w_in", "w_out", "router_bias", "b_in",
                                       "b_out", "shared_w_in", "shared_w_out", "shared_gate"}));
