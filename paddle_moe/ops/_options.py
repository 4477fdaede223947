"""Turns named options into the numbers that the ops take. Exported models store those numbers."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._dtypes import DTypeLike, float_name
from ._call import untraced

MAX_EXPERTS = 4096
MAX_CHOICES = 128
_INT32_MAX = 2**31 - 1

# In the order of Activation in kernels/common/activation.h.
_ACTIVATIONS = (None, "swiglu", "geglu", "clamped_swiglu", "gelu", "gelu_tanh", "relu", "silu")
GATED_ACTIVATIONS = _ACTIVATIONS[1:4]
# In the order of Format in kernels/quant/format.h, after the unquantised.
FORMATS = ("fp8", "int8", "int4")


def _code(argument: str, value: Any, choices: Sequence[str | None]) -> int:
    if not isinstance(value, (str, type(None))) or value not in choices:
        raise ValueError(f"{argument} must be one of {', '.join(map(str, choices))}; got {value!r}")
    return choices.index(value)


def activation_code(activation: str | None) -> int:
    return _code("activation", activation, _ACTIVATIONS)


def scoring_code(scoring: str) -> int:
    return _code("scoring", scoring, ("softmax", "sigmoid"))


def check_act_type(act_type: str) -> str:
    _code("act_type", act_type, ("gelu", "relu"))
    return act_type


def fp8_format_code(fp8_format: str | None) -> int:
    return _code("fp8_format", fp8_format, (None, "e4m3", "e5m2"))


def format_code(format: str) -> int:
    return 1 + _code("format", format, FORMATS)


def dtype_code(argument: str, dtype: DTypeLike) -> int:
    return ("float32", "float16", "bfloat16").index(float_name(dtype, argument))


def flag(argument: str, value: Any) -> bool:
    """Truthiness would let "false", or a tensor in the wrong position, pass."""
    if not isinstance(value, (int, np.bool_, np.integer)) or value not in (0, 1):
        came = repr(value) if isinstance(value, (str, int)) else type(value).__name__
        raise TypeError(f"{argument} must be True or False, got {came}")
    return bool(value)


def any_int(argument: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{argument} must be an int, got {type(value).__name__}")
    return int(value)


def int_in_range(argument: str, value: Any, least: int, most: int = _INT32_MAX) -> int:
    if not least <= any_int(argument, value) <= most:
        raise ValueError(f"{argument} must be from {least} to {most}, got {value}")
    return int(value)


def positive_int(argument: str, value: Any, most: int = _INT32_MAX) -> int:
    return int_in_range(argument, value, 1, most)


def _finite_float(argument: str, value: Any) -> float:
    if not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{argument} must be a number, got {type(value).__name__}")
    if not math.isfinite(value):
        raise ValueError(f"{argument} must be finite, got {value}")
    return float(value)


def positive_float(argument: str, value: Any) -> float:
    if _finite_float(argument, value) <= 0:
        raise ValueError(f"{argument} must be positive, got {value}")
    return float(value)


def capacity_option(capacity_factor: float | None) -> float:
    return 0.0 if capacity_factor is None else positive_float("capacity_factor", capacity_factor)


@untraced
def route_options(
    top_k: int,
    scoring: str,
    renormalize: bool,
    num_groups: int,
    top_groups: int,
    group_score: str,
    scale: float,
) -> tuple[list[int], list[float]]:
    ints = [
        positive_int("top_k", top_k, MAX_CHOICES),
        scoring_code(scoring),
        int(flag("renormalize", renormalize)),
        positive_int("num_groups", num_groups, MAX_EXPERTS),
        positive_int("top_groups", top_groups, num_groups),
        _code("group_score", group_score, ("top2", "max")),
    ]
    return ints, [_finite_float("scale", scale)]
