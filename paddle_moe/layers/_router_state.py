"""Loads a router's entries in the other forms in which they are saved, all without loss."""

from __future__ import annotations

import functools
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._dtypes import FLOATS, to_numpy, to_tensor
from .._paddle.layer import (
    Slot,
)
from .._paddle.tensors import (
    is_filled,
)

# To NumPy, Paddle passes bfloat16 as uint16.
_HALVES = (np.float16, FLOATS["bfloat16"], np.uint16)


def accept_other_forms(
    entries: MutableMapping[str, Any], prefix: str, state: Mapping[str, Any], by_key: bool
) -> None:
    """Lets a float32 tensor take half precision, and the selection bias either [E] or [1, E].

    `by_key` is `set_state_dict`'s `use_structured_name`.
    """
    for name in ("weight", "bias", "selection_bias"):
        if (target := entries.get(prefix + name)) is None:
            continue
        entry = state.get(prefix + name if by_key else target.name)
        if not isinstance(entry, (Tensor, np.ndarray)) or not is_filled(target):
            continue
        shape, size = tuple(entry.shape), target.shape[-1]
        reshapes = name == "selection_bias" and {shape, tuple(target.shape)} == {(size,), (1, size)}
        if reshapes or (shape == tuple(target.shape) and _widens(entry, target)):
            entries[prefix + name] = Slot(shape, functools.partial(_set, target), target.name)


def _widens(entry: Tensor | np.ndarray, target: Tensor) -> bool:
    halves = (paddle.float16, paddle.bfloat16) if isinstance(entry, Tensor) else _HALVES
    return target.dtype == paddle.float32 and entry.dtype in halves


def _set(target: Tensor, entry: Tensor | np.ndarray) -> None:
    """Converts on the host, because Paddle may have no kernels for the GPU."""
    array = to_numpy(entry) if isinstance(entry, Tensor) else entry
    if _widens(array, target):
        floats = array.view(FLOATS["bfloat16"]) if array.dtype == np.uint16 else array
        array = floats.astype(np.float32)
    target.set_value(to_tensor(array.reshape(target.shape), target.place))
