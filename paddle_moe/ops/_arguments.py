"""Checks of single arguments. Each names the argument in its error, and returns a plain value."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import numpy as np
import paddle
from paddle import Tensor

MAX_EXPERTS = 4096
MAX_CHOICES = 128
INT32_MAX = 2**31 - 1
FLOAT32_MAX = float(np.finfo(np.float32).max)
_NUMPY = (np.generic, np.ndarray)

Counts: TypeAlias = "Tensor | Sequence[int] | np.ndarray"


def one_of(argument: str, value: Any, choices: Sequence[str | None]) -> int:
    """The place of `value` in `choices`."""
    if not isinstance(value, (str, type(None))) or value not in choices:
        raise ValueError(f"{argument} must be one of {', '.join(map(str, choices))}; got {value!r}")
    return choices.index(value)


def check_act_type(act_type: str) -> str:
    one_of("act_type", act_type, ("gelu", "relu"))
    return act_type


def _plain(value: Any) -> Any:
    """Python's own number for a NumPy scalar, or for an array without axes."""
    return value.item() if isinstance(value, _NUMPY) and value.ndim == 0 else value


def flag(argument: str, value: Any) -> bool:
    """A plain `bool(value)` would accept "false", or a tensor passed in the wrong position."""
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


def finite_float(argument: str, value: Any) -> float:
    value = _plain(value)
    if not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{argument} must be a number, got {type(value).__name__}")
    if not abs(cast(float, value)) <= FLOAT32_MAX:  # NaN fails this too
        raise ValueError(f"{argument} must be finite in float32, got {value}")
    return float(value)


def positive_float(argument: str, value: Any) -> float:
    if finite_float(argument, value) <= 0:
        raise ValueError(f"{argument} must be positive, got {value}")
    return float(value)


def non_negative_float(argument: str, value: Any) -> float:
    if finite_float(argument, value) < 0:
        raise ValueError(f"{argument} must not be negative, got {value}")
    return float(value)


def capacity_of(factor: float, count: int, experts: int) -> int:
    """⌈factor · count / experts⌉, up to `count`, rounded as the ops round it."""
    return math.ceil(min(float(np.float32(factor)) * count / experts * (1 - 2**-23), count))


def counts_tensor(argument: str, counts: Counts, beside: Any = None) -> Tensor:
    """Makes a tensor of a list, tuple or array of each expert's rows. The op checks anything else.

    It is on the device of `beside`, or else on the host, where the op can check its values.
    """
    listed = counts.tolist() if isinstance(counts, np.ndarray) else counts
    if not isinstance(listed, (list, tuple)):
        return counts
    values = [int_in_range(f"each of {argument}", each, 0) for each in listed]
    place = beside.place if isinstance(beside, Tensor) else paddle.CPUPlace()
    tensor = paddle.to_tensor(np.array(values, np.int32), place=place)
    tensor.stop_gradient = True
    return tensor
