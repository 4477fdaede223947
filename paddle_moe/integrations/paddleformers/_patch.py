"""Finds a model's MoE blocks, checks them all, and only then changes them."""

from __future__ import annotations

import types
from typing import Any

from paddle.nn import Layer

from ...ops._arguments import flag
from . import _ernie, _expert_parallel
from ._classes import has_unmodified_forward, is_a, is_within
from ._experts import (
    PatchedExperts,
    PatchedGptOssExperts,
    PatchedShardedExperts,
    PatchedStackedExperts,
)
from ._holders import check_not_held
from ._refusals import UnsupportedError
from ._unmodified_adapters import NO_GPT_OSS, NO_LORAGA
from ._unmodified_experts import UnmodifiedExperts, describe

_ERNIE, _GPT_OSS = "Ernie4_5_MoeSparseMoeBlock", "GptOssMLP"
_BLOCKS = (
    "Qwen2MoeSparseMoeBlock",
    "Qwen3MoeSparseMoeBlock",
    "DeepseekV3MoE",
    "Glm4MoeMoE",
    _ERNIE,
    _GPT_OSS,
)


def patch(model: Layer, *, fuse_main_grad: bool = False) -> list[str]:
    """Swaps our experts into each MoE block of a PaddleFormers model, in place.

    Routers, shared experts and the state dict stay as they are. Call it before making the
    optimiser or wrapping the model for distributed training, and before or after `LoRAModel`.
    Under expert parallelism, call it on every rank.

    Args:
        fuse_main_grad: turns on that option of `Experts` in every block, for a trainer with
            `amp_master_grad`.

    Returns:
        The names of the blocks whose experts it replaced, as in `model.named_sublayers()`. Blocks
        that were patched already are left out.

    Raises:
        ValueError: if the model has no such block, or one that we cannot serve. Nothing is
            changed then.
    """
    if not isinstance(model, Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, got {type(model).__name__}")
    fuse_main_grad = flag("fuse_main_grad", fuse_main_grad)
    found = _find_blocks(model)
    blocks = {name: block for name, block in found.items() if not _is_patched(block)}
    described = {name: _inspect(name, block) for name, block in blocks.items()}
    if any(each.adapters for each in described.values()) and _uses_loraga(model):
        raise ValueError(f"cannot patch {type(model).__name__}: {NO_LORAGA}")
    check_not_held(model, blocks)
    for name, block in blocks.items():
        _swap_experts(block, described[name])
    if fuse_main_grad:
        for block in found.values():
            block.experts.fuse_main_grad = True
    for layer in model.sublayers(include_self=True):
        if is_a(layer, "PipelinePretrainedModel"):
            layer._set_pipeline_name_mapping()  # it has cached the names of the parameters
    return list(blocks)


def _find_blocks(model: Layer) -> dict[str, Layer]:
    layers = dict(model.named_sublayers(include_self=True))
    kinds = *_BLOCKS, *_expert_parallel.BLOCKS
    blocks = {name: each for name, each in layers.items() if is_a(each, *kinds)}
    if blocks:
        return blocks
    classes = {base for each in layers.values() for base in type(each).__mro__}
    if any(is_within(each.__module__, "paddlefleet") for each in classes):
        raise ValueError(
            f"cannot patch {type(model).__name__}: it is built on PaddleFleet. Use "
            "paddle_moe.integrations.paddlefleet.patch, or for Qwen and GLM build the model with "
            "PaddleFormers' class that ends in ForCausalLMDeprecated"
        )
    raise ValueError(
        f"found no MoE block in {type(model).__name__}; patch knows {', '.join(_BLOCKS)}"
    )


def _inspect(name: str, block: Layer) -> UnmodifiedExperts:
    try:
        return _inspect_block(block)
    except UnsupportedError as error:
        raise ValueError(f"cannot patch {name or type(block).__name__}: {error}") from None


def _uses_loraga(model: Layer) -> bool:
    layers = model.sublayers(include_self=True)
    return any(is_a(each, "LoRAModel") and each.lora_config.loraga for each in layers)


def _is_patched(block: Layer) -> bool:
    return isinstance(getattr(block, "experts", None), PatchedExperts)


def _inspect_block(block: Layer) -> UnmodifiedExperts:
    """Changes nothing. Raises UnsupportedError for a block that `_swap_experts` cannot serve."""
    config = getattr(block, "config", block)
    if getattr(config, "tensor_model_parallel_size", 1) > 1 or config.sequence_parallel:
        raise UnsupportedError("it is tensor or sequence parallel")
    if not has_unmodified_forward(block):
        raise UnsupportedError("its forward is not PaddleFormers' own. Patch before to_static")
    if is_a(block, _ERNIE):
        _ernie.check(block)
    if is_a(block, *_expert_parallel.BLOCKS):
        _expert_parallel.check(block)
    if is_a(block, _GPT_OSS) and is_a(block.experts, "LoRAMoeExperts"):
        raise UnsupportedError(NO_GPT_OSS)
    return describe(block.experts, _expert_group(block))


def _expert_group(block: Layer) -> Any:
    """None if this rank holds all of the block's experts."""
    if is_a(block, _ERNIE):
        return block.group if block.world_size > 1 else None
    return block.moe_group if is_a(block, *_expert_parallel.BLOCKS) else None


def _swap_experts(block: Layer, described: UnmodifiedExperts) -> None:
    if is_a(block, _ERNIE):
        kind = PatchedExperts if described.group is None else PatchedShardedExperts
        block.experts = kind(block.experts, described, block.recompute)
        # Unlike a closure, a bound method follows the block through deepcopy.
        block.forward = types.MethodType(_ernie.forward, block)
    elif is_a(block, *_expert_parallel.BLOCKS):
        block.experts = PatchedShardedExperts(block.experts, described, False)
        _expert_parallel.use_our_exchange(block)
    elif is_a(block, _GPT_OSS):
        block.experts = PatchedGptOssExperts(block.experts, described, False)
    else:
        kind = PatchedStackedExperts if block.fd_fallback else PatchedExperts
        block.experts = kind(block.experts, described, False)
        # The block's own forward now calls experts(x, expert_ids, weights). The config, by which
        # checkpoints are converted, keeps its value.
        block.fd_fallback = True
