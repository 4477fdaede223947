"""Turns named options into the numbers that the ops take. Exported models store those numbers."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

MAX_EXPERTS = 4096
MAX_CHOICES = 128

# In the order of Activation in kernels/common/activation.h.
_ACTIVATIONS = (None, "swiglu", "geglu", "clamped_swiglu", "gelu", "gelu_tanh", "relu", "silu")
GATED_ACTIVATIONS = _ACTIVATIONS[1:4]


def _code(argument: str, value: Any, choices: Sequence[str | None]) -> int:
    if value not in choices:
        raise ValueError(f"{argument} must be one of {', '.join(map(str, choices))}; got {value!r}")
    return choices.index(value)


def activation_code(activation: str | None) -> int:
    return _code("activation", activation, _ACTIVATIONS)


def positive_int(argument: str, value: Any, most: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{argument} must be an int, got {type(value).__name__}")
    if not 1 <= int(value) <= most:
        raise ValueError(f"{argument} must be from 1 to {most}, got {value}")
    return int(value)


def route_options(
    top_k: int,
    scoring: str,
    renormalize: bool,
    num_groups: int,
    top_groups: int,
    group_score: str,
    scale: float,
) -> tuple[list[int], list[float]]:
    if not isinstance(scale, (float, numbers.Real)):
        raise TypeError(f"scale must be a number, got {type(scale).__name__}")
    if not math.isfinite(scale):
        raise ValueError(f"scale must be finite, got {scale}")
    ints = [
        positive_int("top_k", top_k, MAX_CHOICES),
        _code("scoring", scoring, ("softmax", "sigmoid")),
        int(bool(renormalize)),
        positive_int("num_groups", num_groups, MAX_EXPERTS),
        positive_int("top_groups", top_groups, num_groups),
        _code("group_score", group_score, ("top2", "max")),
    ]
    return ints, [float(scale)]
