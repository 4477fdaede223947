// The permute family, which sorts rows by expert and sums them back.
#include "moe/permute.h"

#include "ops/arguments.h"

// input_act [T,H], indices [T,K] or [T] → y [R,H], row_id_map int32 [K·T].
namespace paddle_moe::permute {

MOE_INPUTS(input_act, indices);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("input_act", in.input_act);
  return permute_rows(device, in.input_act, in.indices, options.num_out_tokens);
}

Shapes infer_shapes(const Inputs<Shape>& in, const Options& options) {
  const int64_t pairs = times(axis(in.input_act, 0), choices_of(in.indices));
  const int64_t rows = options.num_out_tokens > 0 ? options.num_out_tokens : pairs;
  return {{rows, axis(in.input_act, 1)}, {pairs}};
}

DataTypes infer_dtypes(const Inputs<DataType>& in) { return {in.input_act, DataType::INT32}; }

MOE_OP(permute, y, row_id_map);

MOE_GRAD_INPUTS(indices, row_id_map, GRAD(y));

Tensors backward(const GradInputs<Tensor>& in, const Options&) {
  const char* name = "the gradient of y";
  const Device device(name, in.d_y);
  const int tokens = in.indices.dims()[0], top_k = choices_of(in.indices.shape()),
            rows = in.d_y.dims()[0];
  return {
      copy_gradient(device, name, in.d_y, {integers(in.row_id_map), tokens, top_k, rows, true})};
}

Shapes infer_grad_shapes(const GradInputs<Shape>& in) {
  return {{axis(in.indices, 0), axis(in.d_y, 1)}};
}

DataTypes infer_grad_dtypes(const GradInputs<DataType>& in) { return {in.d_y}; }

MOE_GRAD_OP_WITH_INFERENCE(permute, input_act);

}  // namespace paddle_moe::permute

// input_act [R,H], row_id_map [K·T], probs [T,K] → y [T,H].
namespace paddle_moe::unpermute {

MOE_INPUTS(input_act, row_id_map, probs);

template <class AnyInputs, class AnyOptions>
RowSum sum_of(const Device& device, const AnyInputs& in, const AnyOptions& options) {
  return permuted_sum(device, in.input_act, in.row_id_map, in.probs, Fp8Format(options.fp8_format));
}

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("input_act", in.input_act);
  return {sum_of(device, in, options).forward(device)};
}

Shapes infer_shapes(const Inputs<Shape>& in) {
  return {{axis(in.probs, 0), axis(in.input_act, 1)}};
}

DataTypes infer_dtypes(const Inputs<DataType>& in) { return {in.input_act}; }

MOE_OP(unpermute, y);

MOE_GRAD_INPUTS(input_act, row_id_map, probs, GRAD(y));

Tensors backward(const GradInputs<Tensor>& in, const Options& options) {
  const Device device("input_act", in.input_act);
  return sum_of(device, in, options).backward(device, in.d_y, in.probs);
}

MOE_GRAD_OP(unpermute, input_act, probs);

}  // namespace paddle_moe::unpermute

// The gradient of unpermute, as an op of its own.
namespace paddle_moe::unpermute_backward {

MOE_INPUTS(dy, input_act, row_id_map, probs);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("input_act", in.input_act);
  return unpermute::sum_of(device, in, options).backward(device, in.dy, in.probs);
}

Shapes infer_shapes(const Inputs<Shape>& in) { return {in.input_act, in.probs}; }

DataTypes infer_dtypes(const Inputs<DataType>& in) { return {in.input_act, in.probs}; }

MOE_OP(unpermute_backward, d_input_act, d_probs);

}  // namespace paddle_moe::unpermute_backward

// unpermute without probs. It is a separate op because a gradient op cannot have an optional
// output.
namespace paddle_moe::unpermute_sum {

MOE_INPUTS(input_act, row_id_map);

template <class AnyInputs>
RowSum sum_of(const Device& device, const AnyInputs& in, const Options& options) {
  return permuted_sum(device, in.input_act, in.row_id_map, kAbsent, Fp8Format(options.fp8_format),
                      options.top_k);
}

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("input_act", in.input_act);
  return {sum_of(device, in, options).forward(device)};
}

Shapes infer_shapes(const Inputs<Shape>& in, const Options& options) {
  const int64_t pairs = axis(in.row_id_map, 0);
  return {{pairs < 0 ? -1 : pairs / std::max(1, options.top_k), axis(in.input_act, 1)}};
}

DataTypes infer_dtypes(const Inputs<DataType>& in) { return {in.input_act}; }

MOE_OP(unpermute_sum, y);

MOE_GRAD_INPUTS(input_act, row_id_map, GRAD(y));

Tensors backward(const GradInputs<Tensor>& in, const Options& options) {
  const Device device("input_act", in.input_act);
  return sum_of(device, in, options).backward(device, in.d_y);
}

MOE_GRAD_OP(unpermute_sum, input_act);

}  // namespace paddle_moe::unpermute_sum
