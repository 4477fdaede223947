"""Checks a state dict's entries, and writes them into a layer's tensors without a Paddle kernel."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from paddle import Tensor

from .._dtypes import FLOATS, float_name, to_numpy, to_tensor
from .._paddle.tensors import check_tensor, is_filled, moved

Entry: TypeAlias = "Tensor | np.ndarray"


def check_mapping(argument: str, state: Any) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"{argument} must be a dict of tensors, got {type(state).__name__}")


def check_keys(state: Mapping[str, Any], expected: Collection[str]) -> None:
    if missing := [key for key in expected if key not in state]:
        raise ValueError(f"the state dict lacks {', '.join(missing)}")
    if unknown := [str(key) for key in state if key not in expected]:
        raise ValueError(f"the layer has no place for the state dict's {', '.join(unknown)}")


def check_entry(key: str, entry: Any, shape: Sequence[int] | None = None) -> None:
    if not isinstance(entry, (Tensor, np.ndarray)):
        raise TypeError(f"{key} must be a paddle.Tensor or an array, got {type(entry).__name__}")
    if isinstance(entry, Tensor):
        check_tensor(key, entry)
        if not is_filled(entry):
            raise ValueError(f"{key} holds no data")
    if shape is not None and list(entry.shape) != list(shape):
        raise ValueError(f"{key} must have shape {list(shape)}, got {list(entry.shape)}")


def on_device(place: Any, entry: Entry) -> Tensor:
    return to_tensor(entry, place) if isinstance(entry, np.ndarray) else moved(entry, place)


def as_array(entry: Entry) -> np.ndarray:
    """To NumPy, Paddle passes bfloat16 as uint16."""
    array = to_numpy(entry) if isinstance(entry, Tensor) else entry
    return array.view(FLOATS["bfloat16"]) if array.dtype == np.uint16 else array


def converted(key: str, entry: Entry, dtype: Any, place: Any) -> Tensor:
    """The entry as a tensor to copy from. A float is converted to another float, on the host."""
    tensor = on_device(place, entry).detach()
    if tensor.dtype == dtype:
        return tensor
    try:
        float_name(tensor.dtype)
        wanted = FLOATS[float_name(dtype)]
    except ValueError:
        raise ValueError(f"{key} must be {dtype}, got {tensor.dtype}") from None
    return to_tensor(as_array(entry).astype(np.float32).astype(wanted), place)


def overwrite(target: Tensor, source: Tensor) -> None:
    """Keeps the target's address. `copy_` would also give it the source's `stop_gradient`."""
    target.detach().copy_(source, True)
