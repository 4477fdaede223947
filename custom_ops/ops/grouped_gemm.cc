// x [M,P], w [E,P,N] or [E,N,P], counts [E], bias [E,N] or [E,1,N] → y [M,N], or [M,N/2] if gated.
// int options: trans_b, activation
#include "kernels/routing/segments.h"
#include "ops/support/experts.h"
#include "ops/support/register.h"

namespace paddle_moe::grouped_gemm {

// Counts may be on either device. The host checks them whenever that costs no wait.
Tensor checked_counts(const Device& device, const Tensor& counts, int experts, int rows) {
  check_integers("counts", counts);
  check_shape("counts", counts, {experts}, "[E]");
  if (device.is_gpu() && !counts.is_cpu()) {
    device.check_here("counts", counts);
    if (!checks_device_faults()) return counts;
  }
  const Tensor on_host = counts.is_cpu() ? counts : counts.copy_to(phi::CPUPlace(), true);
  check(check_counts(integers(on_host), experts, rows));
  if (!device.is_gpu()) return on_host;
  return counts.is_cpu() ? counts.copy_to(device.place(), false) : counts;
}

std::vector<Tensor> forward(const Tensor& x, const Tensor& w, const Tensor& given_counts,
                            const OptionalTensor& bias, const IntOptions& ints,
                            const FloatOptions&) {
  const bool trans_b = option(ints, 0, 0);
  const Activation activation = activation_option(ints, 1);
  const Device device("x", x);
  check_floats("x", x);
  if (x.shape().size() != 2) refuse("x must have shape [M, P], got ", text(x.shape()));
  const auto [rows, depth] = check_matrix("x", x);
  const char* layout = trans_b ? "[E, N, P]" : "[E, P, N]";
  check_like_x(device, "w", w, x);
  check_weight_rank("w", w, 3, layout);
  const int experts = w.shape()[0], columns = w.shape()[trans_b ? 1 : 2];
  check_range("the number of experts", experts, 1, kMaxExperts);
  check_shape("w", w, {experts, trans_b ? columns : depth, trans_b ? depth : columns}, layout);
  if (is_gated(activation) && columns % 2 != 0) {
    refuse("w must have an even N for a gated activation, got ", columns);
  }
  check_bias(device, "bias", bias, x, experts, columns);
  const Tensor counts = checked_counts(device, given_counts, experts, rows);

  const int features = is_gated(activation) ? columns / 2 : columns;
  Tensor y = device.empty({rows, features}, x.dtype());
  if (rows == 0) return {y};
  Tensor storage = device.empty({2 * experts + 1}, DataType::INT32);
  int32_t* starts = storage.data<int32_t>();
  const SegmentParams plan{integers(counts), starts, starts + experts, starts + 2 * experts,
                           writable(y),      rows,   features,         experts};
  device.launch(plan);
  device.launch(GemmParams{floats(x), nullptr, floats(w), trans_b, floats(bias), activation,
                           writable(y), Segments{plan.starts, plan.counts, experts, rows},
                           plan.tile_counter, depth, features});
  return {y};
}

std::vector<Shape> infer_shapes(const Shape& x, const Shape& w, const Shape&, const OptionalShape&,
                                const IntOptions& ints, const FloatOptions&) {
  const int64_t columns = axis(w, option(ints, 0, 0) ? 1 : 2);
  return {
      with_last(x, columns > 0 && is_gated(activation_option(ints, 1)) ? columns / 2 : columns)};
}

std::vector<DataType> infer_dtypes(const DataType& x, const DataType&, const DataType&,
                                   const OptionalDataType&) {
  return {x};
}

}  // namespace paddle_moe::grouped_gemm

PADDLE_MOE_OP(grouped_gemm).Inputs({"x", "w", "counts", paddle::Optional("bias")}).Outputs({"y"});
