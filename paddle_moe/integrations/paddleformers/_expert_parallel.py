"""The blocks that Qwen3, DeepSeek and GLM4 build under expert parallelism.

They keep their forward, and so their routers' losses. Only the steps that move tokens are replaced.
"""

from __future__ import annotations

import types

from paddle import Tensor
from paddle.nn import Layer

from ._classes import is_a
from ._refusals import UnsupportedError

_MODULAR = "ModularMoELayer"
BLOCKS = (_MODULAR, "MoEFlexTokenLayer")
_FAMILIES = ("qwen3_moe", "deepseek_v3", "glm4_moe")


def check(block: Layer) -> None:
    config = getattr(block, "config", block)
    if config.model_type not in _FAMILIES:
        raise UnsupportedError(
            f"it belongs to {config.model_type}, which is none of {', '.join(_FAMILIES)}"
        )
    if block.moe_group is None:
        raise UnsupportedError(f"it is a {_MODULAR} without an expert-parallel group")
    for option in ("moe_expert_capacity_factor", "moe_subbatch_token_num_before_dispatch"):
        if (getattr(config, option, None) or 0) > 0:
            raise UnsupportedError(f"{option} is not supported under expert parallelism")


def use_our_exchange(block: Layer) -> None:
    if is_a(block, _MODULAR):
        block._forward_with_ep_parallel = types.MethodType(_modular_experts, block)
    else:
        block.token_dispatcher = _NoDispatch()
        block.expert_forward = types.MethodType(_flex_experts, block)


class _NoDispatch:
    """Hands the tokens and their scores to `expert_forward`, because our experts send them."""

    def token_permutation(self, x: Tensor, scores: Tensor, _mask: Tensor) -> tuple[Tensor, Tensor]:
        return x, scores

    def token_unpermutation(self, y: Tensor, _bias: None) -> tuple[Tensor, None]:
        return y, None


def _flex_experts(block: Layer, x: Tensor, scores: Tensor) -> Tensor:
    return _run(block.experts, x, scores, block.moe_router_topk)


def _modular_experts(
    block: Layer, x: Tensor, _ids: Tensor, _weights: Tensor, scores: Tensor, *_unused: Tensor
) -> Tensor:
    """PaddleFormers' exchanges also read `scores`. With one choice, `_weights` differs from it."""
    return _run(block.experts, x, scores, block.num_experts_per_tok)


def _run(experts: Layer, x: Tensor, scores: Tensor, top_k: int) -> Tensor:
    """`scores` [T, E] holds the routing weights, and zeros for the experts not chosen."""
    weights, expert_ids = scores.topk(top_k, axis=-1)
    return experts(x.reshape([-1, x.shape[-1]]), expert_ids, weights).reshape(x.shape)
