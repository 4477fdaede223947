"""Reads the adapters that `LoRAModel` has put on unmodified experts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from paddle import nn

from ._classes import is_a
from ._layout import Piece
from ._refusals import UnsupportedError, check_alike, check_stackable

# Our parameters for each of PaddleFormers' matrices are lora_<part>_a and lora_<part>_b.
_PARTS = {
    "up_gate_proj": "in",
    "gate_up_proj": "in",
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "out",
}
NO_DROPOUT = "our adapters have no dropout, but lora_dropout is not 0"
NO_LORAGA = "our adapters cannot start from the weights' gradients, but loraga is set"
NO_GPT_OSS = "PaddleFormers' LoRAMoeExperts cannot run gpt-oss: take them out of target_modules"
NO_SHARDED = (
    "LoRAModel does not mark the adapters of expert-parallel experts as no_sync, so different "
    "experts' would be averaged: take the routed experts out of target_modules"
)


class UnmodifiedAdapters(NamedTuple):
    pieces: tuple[Piece, ...]
    scale: float
    merged: bool
    disabled: bool


def is_adapter(key: str) -> bool:
    return key.endswith(("lora_A", "lora_B"))


def describe_adapters(experts: nn.Layer) -> UnmodifiedAdapters | None:
    layers = {
        name: layer
        for name, layer in experts.named_sublayers(include_self=True)
        if is_a(layer, "LoRALinear", "LoRAMoeExperts")
    }
    if not layers:
        return None
    if isinstance(experts, nn.LayerList):
        check_all_adapted(layers, len(experts))
    if any(isinstance(getattr(each, "lora_dropout", None), nn.Dropout) for each in layers.values()):
        raise UnsupportedError(NO_DROPOUT)
    for attribute in ("r", "scaling", "merged", "disable_lora"):
        check_alike(f"LoRA's {attribute}", [getattr(each, attribute) for each in layers.values()])
    tensors = {key: each for key, each in experts.named_parameters() if is_adapter(key)}
    pieces = tuple(_piece(key, each.name) for key, each in tensors.items())
    check_stackable(pieces, tensors)
    first = next(iter(layers.values()))
    return UnmodifiedAdapters(pieces, first.scaling, first.merged, first.disable_lora)


def check_all_adapted(linears: Iterable[str], num_experts: int) -> None:
    """`linears` are names such as "3.down_proj"."""
    for linear, count in Counter(name.partition(".")[2] for name in linears).items():
        if count != num_experts:
            raise UnsupportedError(
                f"its experts become one stack, but LoRA's target_modules match {linear} in only "
                f"{count} of {num_experts}"
            )


def _piece(key: str, name: str) -> Piece:
    """`key` is like "3.down_proj.lora_A", or "down_proj_lora_A" for stacked experts."""
    expert, _, matrix = key[: -len(".lora_A")].rpartition(".")
    if matrix not in _PARTS:
        raise UnsupportedError(f"our experts have no place for experts.{key}")
    parameter = f"lora_{_PARTS[matrix]}_{key[-1].lower()}"
    return Piece(key, name, parameter, int(expert) if expert else None, "all")
