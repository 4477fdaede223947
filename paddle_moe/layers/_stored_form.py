"""A quantised block's entries in a state dict. Every later release must read them unchanged."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._dtypes import to_tensor
from .._formats import FORMATS
from .._paddle.layer import (
    Slot,
)
from .._paddle.tensors import (
    is_filled,
    moved,
)
from ..ops import QuantizedWeight

VERSION = 1
_HEADER = ("quant_version", "quant_format")

Weights = Mapping[str, QuantizedWeight]


def saved_entries(weights: Weights, prefix: str) -> dict[str, Tensor]:
    """Copies on the host, so that saving a model does not need its device memory twice."""
    header = VERSION, FORMATS[weights["w_in"].format].code
    entries = {
        prefix + key: to_tensor(np.array([number], np.int32), paddle.CPUPlace())
        for key, number in zip(_HEADER, header, strict=True)
    }
    for name, weight in weights.items():
        if not is_filled(weight.values):
            raise ValueError(f"{prefix}{name} holds no data: load a state dict into it first")
        values, scales = weight.stored()
        entries[f"{prefix}{name}.values"] = values.cpu()
        entries[f"{prefix}{name}.scales"] = scales.cpu()
    return entries


def refuse_quantized_state(state: Mapping[str, Any], prefix: str) -> None:
    if prefix + _HEADER[0] in state:
        raise ValueError(
            f"{prefix}w_in is quantised in the state dict, but not in the layer: "
            "load it into the result of quantize()"
        )


def loading_entries(weights: Weights, state: Mapping[str, Any], prefix: str) -> dict[str, Slot]:
    """Checks `state`, and returns the slots through which `set_state_dict` will then load it."""
    if prefix + "w_in" in state:
        raise ValueError(
            f"{prefix}w_in is quantised in the layer, but not in the state dict: "
            "load it into an unquantised layer, and quantize() that"
        )
    expected: dict[str, tuple[str, tuple[int, ...]]]
    expected = {prefix + key: ("int32", (1,)) for key in _HEADER}
    for name, weight in weights.items():
        shapes = QuantizedWeight.stored_shapes(weight.format, weight.shape, gated=weight.gated)
        expected[f"{prefix}{name}.values"] = FORMATS[weight.format].values_dtype, shapes.values
        expected[f"{prefix}{name}.scales"] = FORMATS[weight.format].scales_dtype, shapes.scales
    slots = {key: Slot(shape) for key, (_, shape) in expected.items()}
    if not any(key in state for key in expected):
        return slots  # Paddle reports them as missing, as in any partial load.

    for key, (dtype, shape) in expected.items():
        _check_entry(state, key, dtype, shape)
        _check_header(key, state[key], weights["w_in"].format)
    slots[prefix + _HEADER[0]] = Slot((1,), functools.partial(_load, weights, state, prefix))
    return slots


def _check_entry(state: Mapping[str, Any], key: str, dtype: str, shape: tuple[int, ...]) -> None:
    if key not in state:
        raise ValueError(f"the state dict lacks {key}, which a quantised layer needs")
    entry = state[key]
    if not isinstance(entry, (Tensor, np.ndarray)):
        raise TypeError(f"{key} must be a paddle.Tensor or an array, got {type(entry).__name__}")
    wanted = getattr(paddle, dtype) if isinstance(entry, Tensor) else np.dtype(dtype)
    if entry.dtype != wanted or tuple(entry.shape) != shape:
        raise ValueError(
            f"{key} must be {dtype} of shape {list(shape)}, "
            f"got {entry.dtype} of shape {list(entry.shape)}"
        )


def _check_header(key: str, entry: Any, format: str) -> None:
    if key.endswith("quant_version") and entry.item() != VERSION:
        raise ValueError(
            f"{key} is {entry.item()}, but this paddle_moe reads only version {VERSION}: upgrade it"
        )
    if key.endswith("quant_format") and entry.item() != FORMATS[format].code:
        names = {each.code: each.name for each in FORMATS.values()}
        found = names.get(entry.item(), f"the unknown format {entry.item()}")
        raise ValueError(f"{key} says {found}, but the layer is in {format}")


def _load(weights: Weights, state: Mapping[str, Any], prefix: str, _version: Any) -> None:
    for name, weight in weights.items():
        load_weight(weight, state[f"{prefix}{name}.values"], state[f"{prefix}{name}.scales"])


def load_weight(weight: QuantizedWeight, values: Any, scales: Any) -> None:
    """In place, so that CUDA graphs and traced programs see the new values."""
    place = weight.scales.place
    values, scales = (_on(place, each) for each in (values, scales))
    new = QuantizedWeight.from_stored(
        values, scales, weight.format, weight.shape, gated=weight.gated
    )
    weight.scales.copy_(new.scales, True)
    if is_filled(weight.values):
        weight.values.copy_(new.values, True)
    else:
        weight.values = named(new.values)


def _on(place: Any, entry: Tensor | np.ndarray) -> Tensor:
    return to_tensor(entry, place) if isinstance(entry, np.ndarray) else moved(entry, place)


def named(tensor: Tensor) -> Tensor:
    """A traced program knows a layer's tensors by their names."""
    tensor.name = paddle.utils.unique_name.generate("quantized_weight")
    return tensor
