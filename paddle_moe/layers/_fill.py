"""Gives a layer built under `paddle.LazyGuard` its values, without a Paddle kernel."""

from __future__ import annotations

import numpy as np
import paddle
from paddle.nn import Layer

from .._dtypes import FLOATS, to_tensor


def fill_state(layer: Layer, arrays: dict[str, np.ndarray]) -> None:
    """Takes over `arrays`, which are contiguous and match the state dict, and empties it."""
    for name, tensor in layer.state_dict().items():
        if name in arrays:
            _on_current_device(arrays.pop(name))._share_buffer_to(tensor)
        elif getattr(tensor, "_init_func", None):  # a subclass's own parameter
            tensor.initialize()
    for parameter in layer.parameters():
        parameter._init_func = None  # or initialize() would overwrite the values


def _on_current_device(array: np.ndarray) -> paddle.Tensor:
    if paddle.get_device() != "cpu":
        return to_tensor(array)
    # Sharing the array's memory keeps the peak at one copy of the layer.
    bits = array.view(np.uint16) if array.dtype == FLOATS["bfloat16"] else array
    return paddle.Tensor(value=bits, place=paddle.CPUPlace(), zero_copy=True)
