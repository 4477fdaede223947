// The masked family, which is DeepGEMM's layout: each expert has M rows of its own.
#include "moe/permute.h"
#include "ops/arguments.h"

// x [T,H], topk_idx [T,K] → permute_output [E,M,H], token_nums_per_expert int32 [E],
// permute_indices_per_token int32 [T,K].
namespace paddle_moe::deepgemm_permute {

MOE_INPUTS(x, topk_idx);

Tensors forward(const Inputs<Tensor>& in, const Options& options) {
  const Device device("x", in.x);
  return masked_rows(device, in.x, in.topk_idx, options.num_experts, options.max_tokens_per_expert);
}

Shapes infer_shapes(const Inputs<Shape>& in, const Options& options) {
  return {{options.num_experts, options.max_tokens_per_expert, axis(in.x, 1)},
          {options.num_experts},
          in.topk_idx};
}

DataTypes infer_dtypes(const Inputs<DataType>& in) {
  return {in.x, DataType::INT32, DataType::INT32};
}

MOE_OP(deepgemm_permute, permute_output, token_nums_per_expert, permute_indices_per_token);

MOE_GRAD_INPUTS(topk_idx, permute_indices_per_token, GRAD(permute_output));

Tensors backward(const GradInputs<Tensor>& in, const Options& options) {
  const char* name = "the gradient of permute_output";
  const Device device(name, in.d_permute_output);
  const RowMap map = masked_map(in.topk_idx, in.permute_indices_per_token, options.num_experts,
                                options.max_tokens_per_expert);
  return {copy_gradient(device, name, in.d_permute_output, map)};
}

Shapes infer_grad_shapes(const GradInputs<Shape>& in) {
  return {{tokens_of(in.topk_idx), axis(in.d_permute_output, 2)}};
}

DataTypes infer_grad_dtypes(const GradInputs<DataType>& in) { return {in.d_permute_output}; }

MOE_GRAD_OP_WITH_INFERENCE(deepgemm_permute, x);

}  // namespace paddle_moe::deepgemm_permute

// ffn_out [E,M,H]; permute_indices_per_token, topk_idx and topk_weights [T,K] → y [T,H].
namespace paddle_moe::deepgemm_depermute {

MOE_INPUTS(ffn_out, permute_indices_per_token, topk_idx, topk_weights);

template <class AnyInputs>
RowSum sum_of(const Device& device, const AnyInputs& in) {
  return masked_sum(device, in.ffn_out, in.permute_indices_per_token, in.topk_idx, in.topk_weights);
}

Tensors forward(const Inputs<Tensor>& in, const Options&) {
  const Device device("ffn_out", in.ffn_out);
  return {sum_of(device, in).forward(device)};
}

Shapes infer_shapes(const Inputs<Shape>& in) {
  return {{axis(in.topk_idx, 0), axis(in.ffn_out, 2)}};
}

DataTypes infer_dtypes(const Inputs<DataType>& in) { return {in.ffn_out}; }

MOE_OP(deepgemm_depermute, y);

MOE_GRAD_INPUTS(ffn_out, permute_indices_per_token, topk_idx, topk_weights, GRAD(y));

Tensors backward(const GradInputs<Tensor>& in, const Options&) {
  const Device device("ffn_out", in.ffn_out);
  return sum_of(device, in).backward(device, in.d_y, in.topk_weights);
}

MOE_GRAD_OP(deepgemm_depermute, ffn_out, topk_weights);

}  // namespace paddle_moe::deepgemm_depermute
