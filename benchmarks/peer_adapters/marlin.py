"""Marlin's int4 GEMMs, between vLLM's sort, SwiGLU and sum. Written for vLLM 0.35."""

from __future__ import annotations

from functools import partial

import paddle
import torch
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.activation import MoEActivation, apply_moe_activation
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.scalar_type import scalar_types

from paddle_moe._bench.cases import Calls
from paddle_moe._bench.token_choice import Stored

from .operands import GROUP, Pair, Routings, as_torch, need_dtype, need_multiples, torch_routings

_BLOCK_ROWS = 8, 16, 32, 48, 64


def experts(x: paddle.Tensor, routings: Routings, w_in: Stored, w_out: Stored) -> dict[str, Calls]:
    need_dtype(x, "bfloat16", "float16")
    count, inner, hidden = w_in.values.shape[0], w_in.values.shape[1] // 2, x.shape[1]
    need_multiples(hidden, inner)
    tokens, routes = as_torch(x), torch_routings(routings)
    first, second = _repack(w_in, tokens.dtype), _repack(w_out, tokens.dtype)
    locks = marlin_utils.marlin_make_workspace_new(
        tokens.device, marlin_utils.MARLIN_MAX_BLOCKS_PER_SM
    )
    pairs, top_k = routes[0][1].numel(), routes[0][1].shape[1]

    def forward(block: int, weights: torch.Tensor, expert_ids: torch.Tensor) -> torch.Tensor:
        order = moe_align_block_size(expert_ids, block, count)

        def gemm(rows: torch.Tensor, matrix: Pair, *, is_second: bool) -> torch.Tensor:
            values, scales = matrix
            return ops.moe_wna16_marlin_gemm(
                rows,
                rows.new_empty(pairs, scales.shape[2]),
                b_qweight=values,
                b_bias=None,
                b_scales=scales,
                global_scale=None,
                b_qzeros=None,
                workspace=locks,
                sorted_token_ids=order[0],
                expert_ids=order[1],
                num_tokens_past_padded=order[2],
                topk_weights=weights,
                moe_block_size=block,
                top_k=1 if is_second else top_k,
                mul_topk_weights=is_second,
                b_q_type=scalar_types.uint4b8,
                size_m=rows.shape[0],
                size_n=scales.shape[2],
                size_k=rows.shape[1],
                use_atomic_add=False,
                use_fp32_reduce=True,
                is_zp_float=False,
            )

        activated, y = tokens.new_empty(pairs, inner), torch.empty_like(tokens)
        apply_moe_activation(MoEActivation.SILU, activated, gemm(tokens, first, is_second=False))
        ops.moe_sum(gemm(activated, second, is_second=True).view(-1, top_k, hidden), y)
        return y

    mean = pairs / count  # A block far from an expert's mean number of rows is never the best.
    blocks = [rows for rows in _BLOCK_ROWS if min(mean / 2, 48) <= rows <= max(4 * mean, 16)]
    return {f"block{b}": [partial(forward, b, *route) for route in routes] for b in blocks}


def _repack(stored: Stored, dtype: torch.dtype) -> Pair:
    """By way of GPTQ's layout: [E, in / 8, out] words of values that are offset by 8."""
    words = (as_torch(stored.values) ^ 0x88).view(torch.int32).mT.contiguous()
    scales = as_torch(stored.scales).to(dtype).mT.contiguous()
    sizes = 8 * words.shape[1], words.shape[2]
    return (
        ops.gptq_marlin_moe_repack(words, *sizes, num_bits=4),
        marlin_utils.marlin_moe_permute_scales(scales, *sizes, GROUP),
    )
