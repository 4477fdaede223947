"""The MoE blocks that we patch, and how each comes to call our experts."""

from __future__ import annotations

import types

from paddle.nn import Layer

from . import _ernie
from ._classes import has_stock_forward, is_a
from ._experts import PatchedExperts, PatchedGptOssExperts, PatchedStackedExperts
from ._stock_experts import StockExperts, UnsupportedError, describe

_ERNIE, _GPT_OSS = "Ernie4_5_MoeSparseMoeBlock", "GptOssMLP"
BLOCKS = (
    "Qwen2MoeSparseMoeBlock",
    "Qwen3MoeSparseMoeBlock",
    "DeepseekV3MoE",
    "Glm4MoeMoE",
    _ERNIE,
    _GPT_OSS,
)
# What the models build in place of those under expert parallelism.
PARALLEL_BLOCKS = ("ModularMoELayer", "MoEFlexTokenLayer")


def is_patched(block: Layer) -> bool:
    return isinstance(getattr(block, "experts", None), PatchedExperts)


def inspect_block(block: Layer) -> StockExperts:
    """Changes nothing. Raises UnsupportedError for a block that `swap_experts` cannot serve."""
    if is_a(block, *PARALLEL_BLOCKS):
        raise UnsupportedError(f"{type(block).__name__} is PaddleFormers' expert-parallel block")
    config = getattr(block, "config", block)
    if getattr(config, "tensor_model_parallel_size", 1) > 1 or config.sequence_parallel:
        raise UnsupportedError("it is tensor or sequence parallel")
    if not has_stock_forward(block):
        raise UnsupportedError("its forward is not PaddleFormers' own. Patch before to_static")
    if is_a(block, _ERNIE):
        _ernie.check(block)
    return describe(block.experts)


def swap_experts(block: Layer, described: StockExperts) -> None:
    if is_a(block, _ERNIE):
        block.experts = PatchedExperts(block.experts, described, block.recompute)
        # Unlike a closure, a bound method follows the block through deepcopy.
        block.forward = types.MethodType(_ernie.forward, block)
    elif is_a(block, _GPT_OSS):
        block.experts = PatchedGptOssExperts(block.experts, described, False)
    else:
        kind = PatchedStackedExperts if block.fd_fallback else PatchedExperts
        block.experts = kind(block.experts, described, False)
        # The block's own forward now calls experts(x, expert_ids, weights). The config, by which
        # checkpoints are converted, keeps its value.
        block.fd_fallback = True
