"""Gives a layer built under `paddle.LazyGuard` its values, without a Paddle kernel."""

from __future__ import annotations

import numpy as np
import paddle
from paddle.nn import Layer

from .._dtypes import FLOATS, to_tensor
from ._quantized import empty_weight, freeze
from ._stored_form import load_weight


def fill_state(layer: Layer, arrays: dict[str, np.ndarray]) -> None:
    """Takes over `arrays`, which are contiguous and named as in the state dict, and empties it.

    A matrix that comes as values and scales is in FP8, and makes this an inference layer.
    """
    quantized = [name.removesuffix(".values") for name in arrays if name.endswith(".values")]
    for name, tensor in layer.state_dict().items():
        if name in arrays:
            _on_current_device(arrays.pop(name))._share_buffer_to(tensor)
        elif name not in quantized and getattr(tensor, "_init_func", None):  # a subclass's own
            tensor.initialize()
    for name in quantized:
        _fill_fp8(layer, name, arrays)
    for parameter in layer.parameters():
        parameter._init_func = None  # or initialize() would overwrite the values
    if quantized:
        freeze(layer)


def _fill_fp8(layer: Layer, name: str, arrays: dict[str, np.ndarray]) -> None:
    sublayer, matrix = name.split(".")
    block = getattr(layer, sublayer)
    weight = empty_weight("fp8", getattr(block, matrix).shape, block._is_gated(matrix))
    stored = (_on_current_device(arrays.pop(f"{name}.{part}")) for part in ("values", "scales"))
    load_weight(weight, *stored)
    block._replace(matrix, weight)


def _on_current_device(array: np.ndarray) -> paddle.Tensor:
    if paddle.get_device() != "cpu":
        return to_tensor(array)
    # Sharing the array's memory keeps the peak at one copy of the layer.
    bits = array.view(np.uint16) if array.dtype == FLOATS["bfloat16"] else array
    return paddle.Tensor(value=bits, place=paddle.CPUPlace(), zero_copy=True)
