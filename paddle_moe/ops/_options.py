"""Turns a caller's settings into an op's numbered options. Exported models hold the numbers."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from .._dtypes import FLOATS, float_name
from .._formats import format_named
from ..build._stamp import SOURCES
from ._activations import ACTIVATIONS, PARAMETERS, as_activation
from ._arguments import (
    MAX_CHOICES,
    MAX_EXPERTS,
    finite_float,
    flag,
    int_in_range,
    non_negative_float,
    one_of,
    positive_float,
    positive_int,
)


@cache
def _table() -> dict[tuple[str, str], list[str]]:
    text = (SOURCES / "ops" / "options.h").read_text(encoding="utf-8")
    entries = re.findall(r"^(INT|FLOAT)_OPTIONS\((\w+),([^)]*)\)", text, re.MULTILINE)
    return {(kind, op): re.findall(r"\w+", names) for kind, op, names in entries}


def option_names(op: str) -> tuple[list[str], list[str]]:
    """An op's int options and its float options, in the order of custom_ops/ops/options.h."""
    return _table().get(("INT", op), []), _table().get(("FLOAT", op), [])


class Snapshot:
    """A layer's settings at one moment. It is hashed by identity, so a cache finds it at once."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings


def _bit(argument: str, value: Any) -> int:
    return int(flag(argument, value))


def _activation_code(_argument: str, value: Any) -> int:
    return ACTIVATIONS[as_activation(value).name].code


def _or_else(default: float, number: Callable[[str, Any], float]) -> Callable[[str, Any], float]:
    return lambda argument, value: default if value is None else number(argument, value)


_count = partial(int_in_range, least=0)
# For each setting, the function that checks it and gives its number.
_NUMBERS: dict[str, Callable[[str, Any], float]] = {
    "activation": _activation_code,
    "shared_activation": _activation_code,
    "capacity": _or_else(-1, _count),
    "capacity_factor": _or_else(0.0, positive_float),
    "dtype": lambda _argument, dtype: list(FLOATS).index(float_name(dtype, "out_dtype")),
    "format": lambda _argument, name: format_named(name).code,
    "fp8_format": partial(one_of, choices=(None, "e4m3", "e5m2")),
    "group_score": partial(one_of, choices=("top2", "max")),
    "max_tokens_per_rank": _or_else(0, positive_int),
    "num_out_tokens": _or_else(0, partial(int_in_range, least=-(2**31))),
    "rate": non_negative_float,
    "scoring": partial(one_of, choices=("softmax", "sigmoid", "sqrt_softplus")),
    "top_k": partial(positive_int, most=MAX_CHOICES),
    **dict.fromkeys(("balance", "lora_scale", "scale", "sequence", "z"), finite_float),
    **dict.fromkeys(("experts", "inputs", "max_tokens_per_expert", "outputs"), _count),
    **dict.fromkeys(("expert_capacity", "most_pairs", "first_expert", "flags"), _count),
    **dict.fromkeys(("hidden_size", "ranks", "rows"), positive_int),
    **dict.fromkeys(("batch_invariant", "fuse_main_grad"), _bit),
    **dict.fromkeys(("float32_logits", "gated", "masked", "normalize_scores", "only_y"), _bit),
    **dict.fromkeys(
        ("recompute", "renormalize", "residual", "trans_b", "ue8m0", "weight_on_input"), _bit
    ),
    **dict.fromkeys(
        ("num_experts", "num_groups", "top_groups"), partial(positive_int, most=MAX_EXPERTS)
    ),
}


def option_number(name: str, setting: Any) -> Any:
    return _NUMBERS[name](name, setting)


def option_numbers(settings: dict[str, Any]) -> dict[str, Any]:
    """Checks settings, such as `scoring="sigmoid"`, and returns each option's number by name."""
    options = {name: option_number(name, setting) for name, setting in settings.items()}
    for name in options.keys() & {"activation", "shared_activation"}:
        activation = as_activation(settings[name])
        options |= {f"{name}_{each}": getattr(activation, each) or 0.0 for each in PARAMETERS}
    if "top_groups" in options:
        positive_int("top_groups", options["top_groups"], options["num_groups"])
    check_batch_invariance(options.get("batch_invariant"), options.get("capacity_factor"))
    return options


def check_batch_invariance(batch_invariant: Any, capacity_factor: float | None) -> None:
    if batch_invariant and capacity_factor:
        raise ValueError(
            "batch_invariant cannot be combined with capacity_factor, because the rest of the "
            "batch decides which of a token's pairs are dropped"
        )
