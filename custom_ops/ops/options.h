// Every op's int options and float options, in order. C++ includes this table, and Python reads it.
//
// Exported models store the options as two lists of numbers, so only append. An option that a list
// lacks is 0, and so 0 must mean what the op did before it had the option. An op that is not here
// has no options.
//
// A name has one meaning in every op. With "shared_" in front, it is for the shared expert.
//   absent, frozen     a bit for each input of a trainable variant: see binding/signature.h
//   activation         its place in kernels/common/activation.h
//   activation_alpha   0 for 1.702
//   activation_limit   0 for 7
//   batch_invariant    a token's results have the same bits in any batch
//   capacity           the tokens that an expert picks; if negative, capacity_factor decides
//   capacity_factor    0 to drop no pair; in expert choice, 0 for a capacity of S / 16
//   dtype              float32, float16 or bfloat16, from 0
//   expert_capacity    if positive, the pairs that an expert keeps, whatever capacity_factor is
//   experts            of a stack of matrices; 0 for one matrix with no axis for experts
//   first_expert       the id of this rank's first expert
//   flags              bits that the op only passes on to the other ranks
//   format             its place in kernels/formats/formats.h, from 1
//   fp8_format         how to read rows of uint8: 1 for e4m3, 2 for e5m2
//   group_score        0 to rate a group by its two best experts, 1 by its best
//   lora_scale         what multiplies an adapter's a · b
//   max_tokens_per_rank  if positive, the rows of a message for each rank
//   most_pairs         if positive, the caller vouches that no more pairs have an expert
//   num_out_tokens     the rows of the result, if positive
//   only_y             a direct call wants no other output
//   overwritten        a bit for each input: see binding/main_grad.h
//   recompute          the backward computes the pre-activations again, so none are saved
//   scoring            softmax, sigmoid or sqrt_softplus, from 0
//   ue8m0              the scales are powers of two
//   weight_on_input    a routing weight multiplies the expert's input, and not its output
#pragma once

// These define name::IntOptions and name::FloatOptions, with a member for each option.
#define INT_OPTIONS(name, ...) \
  namespace name {             \
  struct IntOptions {          \
    int __VA_ARGS__;           \
  };                           \
  }
#define FLOAT_OPTIONS(name, ...) \
  namespace name {               \
  struct FloatOptions {          \
    float __VA_ARGS__;           \
  };                             \
  }

namespace paddle_moe {

// The whole layer
INT_OPTIONS(layer, activation, shared_activation, top_k, scoring, renormalize, num_groups,
            top_groups, group_score, only_y, weight_on_input, batch_invariant)
FLOAT_OPTIONS(layer, scale, capacity_factor, activation_alpha, activation_limit,
              shared_activation_alpha, shared_activation_limit)
INT_OPTIONS(trainable_layer, absent, frozen, recompute, activation, shared_activation, top_k,
            scoring, renormalize, num_groups, top_groups, group_score, only_y, weight_on_input,
            batch_invariant)
FLOAT_OPTIONS(trainable_layer, scale, capacity_factor, activation_alpha, activation_limit,
              shared_activation_alpha, shared_activation_limit)
INT_OPTIONS(quantized_layer, format, hidden_size, intermediate_size, shared_format,
            shared_hidden_size, shared_intermediate_size, activation, shared_activation, top_k,
            scoring, renormalize, num_groups, top_groups, group_score, only_y, weight_on_input,
            batch_invariant)
FLOAT_OPTIONS(quantized_layer, scale, capacity_factor, activation_alpha, activation_limit,
              shared_activation_alpha, shared_activation_limit)
INT_OPTIONS(given_layer, activation, shared_activation, top_k, scoring, renormalize, num_groups,
            top_groups, group_score, only_y, weight_on_input, batch_invariant)
FLOAT_OPTIONS(given_layer, scale, capacity_factor, activation_alpha, activation_limit,
              shared_activation_alpha, shared_activation_limit)
INT_OPTIONS(trainable_given_layer, absent, frozen, recompute, activation, shared_activation, top_k,
            scoring, renormalize, num_groups, top_groups, group_score, only_y, weight_on_input,
            batch_invariant)
FLOAT_OPTIONS(trainable_given_layer, scale, capacity_factor, activation_alpha, activation_limit,
              shared_activation_alpha, shared_activation_limit)
INT_OPTIONS(quantized_given_layer, format, hidden_size, intermediate_size, shared_format,
            shared_hidden_size, shared_intermediate_size, activation, shared_activation, top_k,
            scoring, renormalize, num_groups, top_groups, group_score, only_y, weight_on_input,
            batch_invariant)
FLOAT_OPTIONS(quantized_given_layer, scale, capacity_factor, activation_alpha, activation_limit,
              shared_activation_alpha, shared_activation_limit)
INT_OPTIONS(extended_layer, absent, frozen, recompute, overwritten, format, hidden_size,
            intermediate_size, shared_format, shared_hidden_size, shared_intermediate_size,
            activation, shared_activation, top_k, scoring, renormalize, num_groups, top_groups,
            group_score, only_y, weight_on_input, batch_invariant)
FLOAT_OPTIONS(extended_layer, scale, capacity_factor, activation_alpha, activation_limit,
              shared_activation_alpha, shared_activation_limit, lora_scale)

// Experts
INT_OPTIONS(fused_experts, activation, weight_on_input, batch_invariant, expert_capacity,
            most_pairs)
FLOAT_OPTIONS(fused_experts, capacity_factor, activation_alpha, activation_limit)
INT_OPTIONS(trainable_fused_experts, absent, frozen, recompute, activation, weight_on_input,
            batch_invariant, expert_capacity, most_pairs)
FLOAT_OPTIONS(trainable_fused_experts, capacity_factor, activation_alpha, activation_limit)
INT_OPTIONS(quantized_experts, format, hidden_size, intermediate_size, activation, weight_on_input,
            batch_invariant, expert_capacity, most_pairs)
FLOAT_OPTIONS(quantized_experts, capacity_factor, activation_alpha, activation_limit)
INT_OPTIONS(fp8_experts, format, hidden_size, intermediate_size, activation, weight_on_input, dtype,
            batch_invariant, expert_capacity, most_pairs)
FLOAT_OPTIONS(fp8_experts, capacity_factor, activation_alpha, activation_limit)
INT_OPTIONS(extended_experts, absent, frozen, recompute, overwritten, format, hidden_size,
            intermediate_size, activation, weight_on_input, batch_invariant, expert_capacity,
            most_pairs)
FLOAT_OPTIONS(extended_experts, capacity_factor, activation_alpha, activation_limit, lora_scale)
INT_OPTIONS(shared_expert, activation, batch_invariant)
FLOAT_OPTIONS(shared_expert, activation_alpha, activation_limit)
INT_OPTIONS(trainable_shared_expert, absent, frozen, recompute, activation, batch_invariant)
FLOAT_OPTIONS(trainable_shared_expert, activation_alpha, activation_limit)
INT_OPTIONS(quantized_shared_expert, format, hidden_size, intermediate_size, activation,
            batch_invariant)
FLOAT_OPTIONS(quantized_shared_expert, activation_alpha, activation_limit)
INT_OPTIONS(extended_shared_expert, absent, frozen, recompute, overwritten, format, hidden_size,
            intermediate_size, activation, batch_invariant)
FLOAT_OPTIONS(extended_shared_expert, activation_alpha, activation_limit)

// Expert choice
INT_OPTIONS(expert_choice, activation, residual, capacity)
FLOAT_OPTIONS(expert_choice, capacity_factor, activation_alpha, activation_limit)
INT_OPTIONS(trainable_expert_choice, absent, frozen, recompute, activation, residual, capacity)
FLOAT_OPTIONS(trainable_expert_choice, capacity_factor, activation_alpha, activation_limit)
INT_OPTIONS(expert_choice_route, capacity)
INT_OPTIONS(trainable_expert_choice_route, absent, frozen, recompute, capacity)

// Routing and balancing
INT_OPTIONS(router_gemm, float32_logits, batch_invariant)
INT_OPTIONS(trainable_router_gemm, absent, frozen, recompute, float32_logits, batch_invariant,
            overwritten)
INT_OPTIONS(route, top_k, scoring, renormalize, num_groups, top_groups, group_score)
FLOAT_OPTIONS(route, scale)
INT_OPTIONS(given_route, top_k, scoring, renormalize, num_groups, top_groups, group_score)
FLOAT_OPTIONS(given_route, scale)
INT_OPTIONS(top_k_gating, top_k)
INT_OPTIONS(router_loss, scoring)
FLOAT_OPTIONS(router_loss, balance, sequence, z)
FLOAT_OPTIONS(balance_bias, rate)

// Grouped GEMMs
INT_OPTIONS(grouped_gemm, trans_b, activation)
FLOAT_OPTIONS(grouped_gemm, activation_alpha, activation_limit)
INT_OPTIONS(masked_grouped_gemm, trans_b, activation)
FLOAT_OPTIONS(masked_grouped_gemm, activation_alpha, activation_limit)
INT_OPTIONS(trainable_grouped_gemm, absent, frozen, recompute, trans_b, activation, masked)
FLOAT_OPTIONS(trainable_grouped_gemm, activation_alpha, activation_limit)
INT_OPTIONS(fp8_masked_gemm, activation, dtype)
FLOAT_OPTIONS(fp8_masked_gemm, activation_alpha, activation_limit)
INT_OPTIONS(quantized_masked_gemm, format, experts, inputs, outputs, gated, activation, dtype)
FLOAT_OPTIONS(quantized_masked_gemm, activation_alpha, activation_limit)

// Moving rows
INT_OPTIONS(permute, num_out_tokens)
INT_OPTIONS(unpermute, fp8_format)
INT_OPTIONS(unpermute_backward, fp8_format)
INT_OPTIONS(unpermute_sum, fp8_format, top_k)
INT_OPTIONS(moe_gather, normalize_scores)
INT_OPTIONS(deepgemm_permute, num_experts, max_tokens_per_expert)

// Between ranks
INT_OPTIONS(plan_exchange, num_experts, ranks, max_tokens_per_rank, hidden_size, dtype, flags)
INT_OPTIONS(pack_tokens, num_experts, rows)
INT_OPTIONS(unpack_tokens, hidden_size, dtype, fp8_format, top_k, first_expert)
INT_OPTIONS(trainable_sum_results, absent, frozen, recompute)

// Conversions of rows and of weights
INT_OPTIONS(quantize_rows, ue8m0)
INT_OPTIONS(quantize_weight, format, experts, inputs, outputs, gated)
INT_OPTIONS(order_weight, format, experts, inputs, outputs, gated)
INT_OPTIONS(store_weight, format, experts, inputs, outputs, gated)
INT_OPTIONS(dequantize_weight, format, experts, inputs, outputs, gated, dtype)

}  // namespace paddle_moe
