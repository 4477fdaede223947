// hidden_states [..., H], router_weights [E,H], bias [E] → logits [..., E].
// int options: whether logits are float32, rather than of hidden_states' dtype
#include "ops/support/register.h"
#include "ops/support/routing.h"

namespace paddle_moe::router_gemm {

DataType out_dtype(DataType input, const IntOptions& ints) {
  return option(ints, 0, 0) ? DataType::FLOAT32 : input;
}

std::vector<Tensor> forward(const Tensor& x, const Tensor& weights, const OptionalTensor& bias,
                            const IntOptions& ints, const FloatOptions&) {
  const Device device("hidden_states", x);
  check_floats("hidden_states", x);
  check_matrix("hidden_states", x);
  const Scoring scoring{weights, bias};
  scoring.check(device, "router_weights", x);
  return {scoring.run(device, x, out_dtype(x.dtype(), ints))};
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape& weights, const OptionalShape&) {
  return {with_last(x, axis(weights, 0))};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const OptionalDataType&,
                                   const IntOptions& ints, const FloatOptions&) {
  return {out_dtype(x, ints)};
}

}  // namespace paddle_moe::router_gemm

PADDLE_MOE_OP(router_gemm)
    .Inputs({"hidden_states", "router_weights", paddle::Optional("bias")})
    .Outputs({"logits"});
