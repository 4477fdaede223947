"""Gives a layer built under `paddle.LazyGuard` its values, without a Paddle kernel."""

from __future__ import annotations

import numpy as np
import paddle
from paddle.nn import Layer

from .._dtypes import FLOATS, to_tensor
from .._formats import FORMATS
from .._paddle.tensors import awaits_initializer, drop_initializer, share_memory
from ._quantized import empty_weight, freeze, load_weight


def fill_state(layer: Layer, arrays: dict[str, np.ndarray]) -> None:
    """Takes over `arrays`, which are contiguous and named as in the state dict.

    A matrix that comes as values and scales is quantised, and freezes the layer.
    """
    quantized = [name.removesuffix(".values") for name in arrays if name.endswith(".values")]
    for name, tensor in layer.state_dict().items():
        if name in arrays:
            share_memory(_on_current_device(arrays.pop(name)), tensor)
        elif name not in quantized and awaits_initializer(tensor):  # a subclass's own
            tensor.initialize()
    for name in quantized:
        _fill_quantized(layer, name, arrays)
    for parameter in layer.parameters():
        drop_initializer(parameter)
    if quantized:
        freeze(layer)


def _fill_quantized(layer: Layer, name: str, arrays: dict[str, np.ndarray]) -> None:
    sublayer, matrix = name.split(".")
    block = getattr(layer, sublayer)
    shape, gated = getattr(block, matrix).shape, block._is_gated(matrix)
    stored = [arrays.pop(f"{name}.{part}") for part in ("values", "scales")]
    code = arrays[f"{sublayer}.quant_format"].item()
    format = next(each.name for each in FORMATS.values() if each.code == code)
    weight = empty_weight(format, shape, gated, stored[1].dtype)
    load_weight(weight, *map(_on_current_device, stored))
    block._replace(matrix, weight)


def _on_current_device(array: np.ndarray) -> paddle.Tensor:
    if paddle.get_device() != "cpu":
        return to_tensor(array)
    # Sharing the array's memory keeps the peak at one copy of the layer.
    bits = array.view(np.uint16) if array.dtype == FLOATS["bfloat16"] else array
    return paddle.Tensor(value=bits, place=paddle.CPUPlace(), zero_copy=True)
