"""Turns named options into the numbers that the ops take. Exported models store those numbers."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from .._dtypes import DTypeLike, float_name
from .._paddle.tracing import untraced

MAX_EXPERTS = 4096
MAX_CHOICES = 128
INT32_MAX = 2**31 - 1
FLOAT32_MAX = float(np.finfo(np.float32).max)
_NUMPY = (np.generic, np.ndarray)

# In the order of Activation in kernels/common/activation.h.
_ACTIVATIONS = (None, "swiglu", "geglu", "clamped_swiglu", "gelu", "gelu_tanh", "relu", "silu")
GATED_ACTIVATIONS = _ACTIVATIONS[1:4]


def _code(argument: str, value: Any, choices: Sequence[str | None]) -> int:
    if not isinstance(value, (str, type(None))) or value not in choices:
        raise ValueError(f"{argument} must be one of {', '.join(map(str, choices))}; got {value!r}")
    return choices.index(value)


def activation_code(activation: str | None) -> int:
    return _code("activation", activation, _ACTIVATIONS)


def scoring_code(scoring: str) -> int:
    return _code("scoring", scoring, ("softmax", "sigmoid"))


def group_score_code(group_score: str) -> int:
    return _code("group_score", group_score, ("top2", "max"))


def check_act_type(act_type: str) -> str:
    _code("act_type", act_type, ("gelu", "relu"))
    return act_type


def fp8_format_code(fp8_format: str | None) -> int:
    return _code("fp8_format", fp8_format, (None, "e4m3", "e5m2"))


def dtype_code(argument: str, dtype: DTypeLike) -> int:
    return ("float32", "float16", "bfloat16").index(float_name(dtype, argument))


def _plain(value: Any) -> Any:
    """Python's own number for a NumPy scalar, or for an array without axes."""
    return value.item() if isinstance(value, _NUMPY) and value.ndim == 0 else value


def flag(argument: str, value: Any) -> bool:
    """Truthiness would let "false", or a tensor in the wrong position, pass."""
    value = _plain(value)
    if not isinstance(value, int) or value not in (0, 1):
        came = repr(value) if isinstance(value, (str, int)) else type(value).__name__
        raise TypeError(f"{argument} must be True or False, got {came}")
    return bool(value)


def any_int(argument: str, value: Any) -> int:
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{argument} must be an int, got {type(value).__name__}")
    return int(value)


def int_in_range(argument: str, value: Any, least: int, most: int = INT32_MAX) -> int:
    if not least <= any_int(argument, value) <= most:
        raise ValueError(f"{argument} must be from {least} to {most}, got {value}")
    return int(value)


def positive_int(argument: str, value: Any, most: int = INT32_MAX) -> int:
    return int_in_range(argument, value, 1, most)


def _finite_float(argument: str, value: Any) -> float:
    value = _plain(value)
    if not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{argument} must be a number, got {type(value).__name__}")
    if not abs(cast(float, value)) <= FLOAT32_MAX:  # NaN fails this too
        raise ValueError(f"{argument} must be finite in float32, got {value}")
    return float(value)


def positive_float(argument: str, value: Any) -> float:
    if _finite_float(argument, value) <= 0:
        raise ValueError(f"{argument} must be positive, got {value}")
    return float(value)


def capacity_option(capacity_factor: float | None) -> float:
    return 0.0 if capacity_factor is None else positive_float("capacity_factor", capacity_factor)


def capacity_of(factor: float, count: int, experts: int) -> int:
    """⌈factor · count / experts⌉, up to `count`, rounded as the ops round it."""
    return math.ceil(min(float(np.float32(factor)) * count / experts * (1 - 2**-23), count))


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
        group_score_code(group_score),
    ]
    return ints, [_finite_float("scale", scale)]
