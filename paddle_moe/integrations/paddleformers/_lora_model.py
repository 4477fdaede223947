"""Teaches PaddleFormers' `LoRAModel` about patched experts.

It knows layers only by their classes, and has no registry for new ones, so we wrap three of its
methods. For a model without patched experts they do what they did before.
"""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Callable, Iterable
from typing import Any

import paddle
from paddle import nn

from ..._paddle.tensors import unfilled_parameter
from ...layers import ShardedExperts
from ._adapters import WithAdapters
from ._layout import Piece
from ._paddlefleet import is_installed
from ._refusals import UnsupportedError
from ._unmodified_adapters import (
    NO_DROPOUT,
    NO_GPT_OSS,
    NO_LORAGA,
    NO_SHARDED,
    check_all_adapted,
    describe_adapters,
)


def extend_lora_model() -> None:
    if not is_installed("paddleformers"):  # Unpickled experts run without it.
        return
    module = importlib.import_module("paddleformers.peft.lora.lora_model")
    if WithAdapters in module.AVAILABLE_LAYERS:
        return
    module.AVAILABLE_LAYERS.append(WithAdapters)  # for merge, unmerge and disable_lora
    for wrapper in (_get_lora_model, _mark_only_lora_as_trainable, _restore_original_model):
        name = wrapper.__name__.removeprefix("_")
        setattr(module.LoRAModel, name, _wrapped(getattr(module.LoRAModel, name), wrapper))


def _wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(self: nn.Layer, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, functools.partial(original, self), *args, **kwargs)

    return method


def _patched_blocks(model: nn.Layer) -> dict[str, nn.Layer]:
    """By the names of their experts."""
    return {
        f"{name}.experts".lstrip("."): layer
        for name, layer in model.named_sublayers(include_self=True)
        if isinstance(dict(layer.named_children()).get("experts"), WithAdapters)
    }


def _matches(patterns: str | Iterable[str] | None, name: str) -> bool:
    patterns = [patterns] if isinstance(patterns, str) else patterns or ()
    return any(re.fullmatch(pattern, name) for pattern in patterns)


def _get_lora_model(
    _self: nn.Layer, original: Callable[..., nn.Layer], model: nn.Layer, lora_config: Any
) -> nn.Layer:
    """PaddleFormers adapts weightless stand-ins, so its options and random numbers apply."""
    targeted = [
        (block, block.experts)
        for name, block in _patched_blocks(model).items()
        if _is_target(name, block.experts, lora_config)
    ]
    try:
        for block, experts in targeted:
            block.experts = _stand_in(experts)
        result = original(model, lora_config)
        for block, experts in targeted:
            if adapters := describe_adapters(block.experts):
                experts._take_adapters(block.experts, adapters)
    finally:
        for block, experts in targeted:
            block.experts = experts
    return result


def _is_target(name: str, experts: WithAdapters, config: Any) -> bool:
    """Raises for options that we cannot honour, before any layer has changed."""
    if experts._is_listed():
        owners = {piece.owner for piece in experts._pieces}
        matched = {each for each in owners if _matches(config.target_modules, f"{name}.{each}")}
        if not matched:
            return False
    elif not _matches(config.target_modules, name):
        return False
    try:
        if isinstance(experts, ShardedExperts):
            raise UnsupportedError(NO_SHARDED)
        if config.loraga:
            raise UnsupportedError(NO_LORAGA)
        if experts._is_listed():
            _check_listed(experts, matched, config)
        elif any(piece.columns == "interleaved" for piece in experts._pieces):
            raise UnsupportedError(NO_GPT_OSS)
    except UnsupportedError as error:
        raise ValueError(f"cannot adapt the patched {name}: {error}") from None
    return True


def _check_listed(experts: WithAdapters, matched: set[str], config: Any) -> None:
    if config.lora_dropout > 0:
        raise UnsupportedError(NO_DROPOUT)
    check_all_adapted(sorted(matched), experts.num_experts)
    if left := {piece.owner for piece in experts._adapter_pieces} - matched:
        raise UnsupportedError(
            f"{min(left)} has an earlier adapter, which target_modules would not replace. Call "
            "restore_original_model() first"
        )


def _stand_in(experts: WithAdapters) -> nn.Layer:
    """Has the names, classes and shapes by which `LoRAModel` finds the unmodified experts."""
    hidden, intermediate = experts.hidden_size, experts.intermediate_size

    def shape(piece: Piece) -> list[int]:
        if piece.parameter == "w_out":
            return [intermediate, hidden]
        return [hidden, 2 * intermediate if piece.columns == "all" else intermediate]

    matrices = [piece for piece in experts._pieces if piece.parameter in ("w_in", "w_out")]
    if not experts._is_listed():
        layer = importlib.import_module("paddleformers.nn.experts").MoeExpertsBase()
        layer.num_experts, layer.act_fn = experts.num_experts, None
        for piece in matrices:
            stack = unfilled_parameter([experts.num_experts, *shape(piece)], "float32")
            setattr(layer, piece.key, stack)
        return layer
    layer = nn.LayerList(nn.Layer() for _ in range(experts.num_experts))
    with paddle.LazyGuard():
        for piece in matrices:
            linear = nn.Linear(*shape(piece), bias_attr=False)
            layer[piece.expert].add_sublayer(piece.owner.partition(".")[2], linear)
    return layer


def _mark_only_lora_as_trainable(self: nn.Layer, original: Callable[[], None]) -> None:
    """The original marks the state dict's entries, and those are only views of our stacks."""
    original()
    config, blocks = self.lora_config, _patched_blocks(self.model)
    chosen = set()
    if blocks and config.trainable_modules:
        state = self.model.state_dict()
        chosen = {state[key].name for key in state if _matches(config.trainable_modules, key)}
    for name, block in blocks.items():
        _mark_stacks(name, block.experts, config.trainable_bias, chosen)


def _mark_stacks(name: str, experts: WithAdapters, bias: str | None, chosen: set[str]) -> None:
    """`chosen` holds the names of the tensors that `trainable_modules` matches."""
    adapted = {piece.owner for piece in experts._adapter_pieces}
    wishes: dict[str, set[bool]] = {}
    for piece in experts._all_pieces():
        has_bias = bias == "all" or (bias == "lora" and piece.owner in adapted)
        wishes.setdefault(piece.parameter, set()).add(
            piece.parameter.startswith("lora_")
            or (has_bias and piece.parameter.startswith("bias_"))
            or piece.name in chosen
        )
    for parameter, stack in experts.named_parameters():
        if len(wish := wishes[parameter]) > 1:
            raise ValueError(
                f"trainable_modules and trainable_bias choose only a part of {name}.{parameter}, "
                "which is one stack in a patched model"
            )
        stack.stop_gradient = not wish.pop()


def _restore_original_model(self: nn.Layer, original: Callable[[], nn.Layer]) -> nn.Layer:
    """The original takes the adapters off linears, and leaves stacked experts theirs."""
    model = original()
    for block in _patched_blocks(model).values():
        if block.experts._is_listed():
            block.experts._drop_adapters()
    return model
