"""Finds a model's MoE blocks, checks them all, and only then changes them."""

from __future__ import annotations

from paddle.nn import Layer

from ._blocks import BLOCKS, PARALLEL_BLOCKS, inspect_block, is_patched, swap_experts
from ._classes import is_a, is_within
from ._holders import check_not_held
from ._stock_experts import StockExperts, UnsupportedError


def patch(model: Layer) -> list[str]:
    """Swaps our experts into each MoE block of a PaddleFormers model, in place.

    Routers, shared experts and the state dict stay as they are. Call it before making the
    optimiser or wrapping the model for distributed training.

    Returns:
        The names of the blocks whose experts it replaced, as in `model.named_sublayers()`. Blocks
        that were patched already are left out.

    Raises:
        ValueError: if the model has no such block, or one that we cannot serve. Nothing is
            changed then.
    """
    if not isinstance(model, Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, got {type(model).__name__}")
    blocks = {name: block for name, block in _find_blocks(model).items() if not is_patched(block)}
    described = {name: _inspect(name, block) for name, block in blocks.items()}
    check_not_held(model, blocks)
    for name, block in blocks.items():
        swap_experts(block, described[name])
    for layer in model.sublayers(include_self=True):
        if is_a(layer, "PipelinePretrainedModel"):
            layer._set_pipeline_name_mapping()  # it has cached the names of the parameters
    return list(blocks)


def _find_blocks(model: Layer) -> dict[str, Layer]:
    layers = dict(model.named_sublayers(include_self=True))
    blocks = {name: each for name, each in layers.items() if is_a(each, *BLOCKS, *PARALLEL_BLOCKS)}
    if blocks:
        return blocks
    classes = {base for each in layers.values() for base in type(each).__mro__}
    if any(is_within(each.__module__, "paddlefleet") for each in classes):
        raise ValueError(
            f"cannot patch {type(model).__name__}: it is built on PaddleFleet. For Qwen and GLM, "
            "build the model with PaddleFormers' class that ends in ForCausalLMDeprecated"
        )
    raise ValueError(
        f"found no MoE block in {type(model).__name__}; patch knows {', '.join(BLOCKS)}"
    )


def _inspect(name: str, block: Layer) -> StockExperts:
    try:
        return inspect_block(block)
    except UnsupportedError as error:
        raise ValueError(f"cannot patch {name or type(block).__name__}: {error}") from None
