"""Refuses a model whose experts' parameters something else holds: it would never see ours."""

from __future__ import annotations

import gc
from collections import Counter

import paddle
from paddle.nn import Layer

from ..._paddle.training import optimized_parameters

_WRAPPERS = ("DataParallel", "MetaParallelBase", "GroupShardedStage2", "GroupShardedStage3")


def check_not_held(model: Layer, blocks: dict[str, Layer]) -> None:
    for layer in model.sublayers(include_self=True):
        if any(each.__name__ in _WRAPPERS for each in type(layer).__mro__):
            raise ValueError(
                f"patch the model before wrapping it in {type(layer).__name__}, "
                "which would not synchronise the new parameters"
            )
    experts = _expert_names(blocks)
    _check_not_tied(model, blocks, experts)
    if _optimized(experts):
        gc.collect()  # the optimiser may be garbage already
        if name := _optimized(experts):
            raise ValueError(
                f"an optimiser holds {name}, and would not train what replaces it: "
                "patch the model before making the optimiser, or delete that one first"
            )


def _expert_names(blocks: dict[str, Layer]) -> dict[int, str]:
    return {
        id(parameter): f"{name}.experts.{key}".lstrip(".")
        for name, block in blocks.items()
        for key, parameter in block.experts.named_parameters()
    }


def _check_not_tied(model: Layer, blocks: dict[str, Layer], experts: dict[int, str]) -> None:
    """A whole block that the model uses twice is fine: it is patched once, and stays shared."""
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    block_uses = Counter(id(each) for _, each in model.named_sublayers(remove_duplicate=False))
    for block in blocks.values():
        for parameter in block.experts.parameters():
            if uses[id(parameter)] > max(block_uses[id(block)], 1):
                raise ValueError(f"{experts[id(parameter)]} is shared, and patching would untie it")


def _optimized(experts: dict[int, str]) -> str | None:
    for each in gc.get_objects():
        if issubclass(type(each), paddle.optimizer.Optimizer):
            for parameter in optimized_parameters(each):
                if id(parameter) in experts:
                    return experts[id(parameter)]
    return None
