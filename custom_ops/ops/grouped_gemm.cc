// x [M,P], w [E,P,N] or [E,N,P], counts [E], bias [E,N] or [E,1,N] → y [M,N], or [M,N/2] if gated.
// The masked op takes x [E,M,P] and gives y [E,M,N]. Options: see support/grouped_gemm.h.
#include "ops/support/grouped_gemm.h"

namespace paddle_moe::grouped_gemm {

std::vector<Tensor> forward(const Tensor& x, const Tensor& w, const Tensor& counts,
                            const OptionalTensor& bias, const IntOptions& ints,
                            const FloatOptions&) {
  return {run_grouped_gemm(x, w, counts, bias, ints, false)};
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape& w, const Shape&, const OptionalShape&,
                                const IntOptions& ints, const FloatOptions&) {
  return {grouped_gemm_shape(x, w, ints)};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&,
                                   const OptionalDataType&) {
  return {x};
}

}  // namespace paddle_moe::grouped_gemm

namespace paddle_moe::masked_grouped_gemm {

std::vector<Tensor> forward(const Tensor& x, const Tensor& w, const Tensor& counts,
                            const OptionalTensor& bias, const IntOptions& ints,
                            const FloatOptions&) {
  return {run_grouped_gemm(x, w, counts, bias, ints, true)};
}

using grouped_gemm::infer_dtypes;
using grouped_gemm::infer_shapes;

}  // namespace paddle_moe::masked_grouped_gemm

PADDLE_MOE_OP(grouped_gemm).Inputs({"x", "w", "counts", paddle::Optional("bias")}).Outputs({"y"});
PADDLE_MOE_OP(masked_grouped_gemm)
    .Inputs({"x", "w", "counts", paddle::Optional("bias")})
    .Outputs({"y"});
