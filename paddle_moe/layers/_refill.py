"""Gives a quantised layer new weights, in the memory that it has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from paddle.nn import Layer

from .._paddle.layer import registered_state
from ..ops import QuantizedWeight
from ._entries import check_entry, check_keys, check_mapping, converted, on_device, overwrite
from ._quantized import Quantizable, copy_weight


def refill(layer: Layer, state: Mapping[str, Any], blocks: dict[str, Quantizable]) -> None:
    """`blocks` are given by their prefixes. Nothing is written until all is checked."""
    check_mapping("state_dict", state)
    weights: dict[str, QuantizedWeight] = {}
    for prefix, block in blocks.items():
        state = block._own_part(state, prefix)
        weights |= {prefix + name: each for name, each in block._quantized_weights().items()}
    if not weights:
        raise ValueError("refill is for a quantised layer: load this one with set_state_dict")
    for key in weights:
        if f"{key}.values" in state:
            raise ValueError(f"{key} is quantised in the state dict: load it with set_state_dict")
    tensors = registered_state(layer)
    check_keys(state, [*weights, *tensors])
    for key, target in (weights | tensors).items():
        check_entry(key, state[key], target.shape)

    new_tensors = {k: converted(k, state[k], each.dtype, each.place) for k, each in tensors.items()}
    new_weights = {
        prefix + name: _quantized_like(block, name, prefix + name, state[prefix + name])
        for prefix, block in blocks.items()
        for name in block._quantized_weights()
    }
    for key, tensor in tensors.items():
        overwrite(tensor, new_tensors[key])
    for key, weight in weights.items():
        copy_weight(weight, new_weights[key])


def _quantized_like(block: Quantizable, matrix: str, key: str, entry: Any) -> QuantizedWeight:
    old = getattr(block, matrix)
    new = block._quantized_matrix(matrix, key, on_device(old.scales.place, entry), old.format)
    if new.scales.dtype != old.scales.dtype:
        raise ValueError(
            f"{key} must be {old.scales.dtype}, which the layer's {old.format} scales are in, "
            f"got {new.scales.dtype}"
        )
    return new
