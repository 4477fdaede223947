"""vLLM's Triton MoE, unquantised and in block FP8. Written for 0.35."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import Any

import paddle
import torch
from vllm.model_executor.layers.fused_moe import fused_moe, override_config

from paddle_moe._bench.cases import Calls
from paddle_moe._bench.token_choice import Stored

from .operands import (
    GROUP,
    Routings,
    as_torch,
    block_fp8,
    need_dtype,
    need_multiples,
    output_major,
    torch_routings,
)

Config = dict[str, int]

# vLLM's tables cover few shapes on each card. On Hopper, one card's table often suits the other.
_HOPPER_CARDS = "NVIDIA_H100_80GB_HBM3", "NVIDIA_H200"
# The tables often choose this tile for long experts, but the default never does.
_LARGE_TILE = dict(
    BLOCK_SIZE_M=128, BLOCK_SIZE_N=256, BLOCK_SIZE_K=64, GROUP_SIZE_M=16, num_warps=8, num_stages=4
)
_ROWS_FOR_LARGE_TILE = 64


def experts(
    x: paddle.Tensor, routings: Routings, w_in: paddle.Tensor, w_out: paddle.Tensor
) -> dict[str, Calls]:
    need_dtype(x, "bfloat16", "float16")
    return _configurations(x, routings, output_major(w_in), output_major(w_out))


def fp8_experts(
    x: paddle.Tensor, routings: Routings, w_in: Stored, w_out: Stored
) -> dict[str, Calls]:
    need_dtype(x, "bfloat16", "float16")
    need_multiples(*w_out.values.shape[1:])
    (first, first_scales), (second, second_scales) = block_fp8(w_in), block_fp8(w_out)
    options = dict(use_fp8_w8a8=True, w1_scale=first_scales, w2_scale=second_scales)
    return _configurations(x, routings, first, second, block_shape=[GROUP, GROUP], **options)


def _configurations(
    x: paddle.Tensor, routings: Routings, first: torch.Tensor, second: torch.Tensor, **options: Any
) -> dict[str, Calls]:
    tokens, routes = as_torch(x), torch_routings(routings)

    def forward(config: Config, weights: torch.Tensor, expert_ids: torch.Tensor) -> torch.Tensor:
        with override_config(config):
            return fused_moe.fused_experts_impl(
                tokens, first, second, weights, expert_ids, **options
            )

    configs = _configs(routes[0][1], second, options.get("block_shape"))
    return {
        label: [partial(forward, config, *route) for route in routes]
        for label, config in configs.items()
    }


def _configs(
    expert_ids: torch.Tensor, second: torch.Tensor, block: list[int] | None
) -> dict[str, Config]:
    """vLLM's own choice on this card, and the others that may beat it."""
    (tokens, top_k), (count, hidden, inner) = expert_ids.shape, second.shape
    dtype = "fp8_w8a8" if block else None
    shapes = (count, 2 * inner, hidden), (count, hidden, inner)
    with override_config(None):  # vLLM leaves an override in place if its call raised.
        stock = fused_moe.try_get_optimal_moe_config(*shapes, top_k, dtype, tokens, block)
    default = fused_moe.get_default_config(tokens, count, inner, hidden, top_k, dtype, block)
    found = {"stock": stock, "default": default}
    if torch.cuda.get_device_capability()[0] == 9:
        suffix = f",dtype={dtype},block_shape=[{GROUP},{GROUP}]" if block else ""
        for card in _HOPPER_CARDS:
            found[card] = _tuned(f"E={count},N={inner},device_name={card}{suffix}.json", tokens)
        if not block and tokens * top_k >= _ROWS_FOR_LARGE_TILE * count:
            found["128x256"] = _LARGE_TILE
    distinct: dict[str, Config] = {}
    for label, config in found.items():
        if config and config not in distinct.values():
            distinct[label] = config
    return distinct


def _tuned(name: str, tokens: int) -> Config:
    """The entry for the nearest number of tokens, or nothing if vLLM has no such table."""
    file = Path(fused_moe.__file__).with_name("configs") / name
    if not file.is_file():
        return {}
    table = json.loads(file.read_bytes())
    return table[min(filter(str.isdigit, table), key=lambda key: abs(int(key) - tokens))]
