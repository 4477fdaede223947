"""Layers whose `w_in` and `w_out` may be quantised."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import numpy as np
from paddle import Tensor
from paddle.nn import Layer

from .._dtypes import FLOATS, to_tensor
from .._formats import format_named
from .._paddle.layer import (
    StateDict,
    StateRequest,
)
from .._paddle.tensors import (
    check_tensor,
    is_filled,
    unfilled_parameter,
)
from .._paddle.training import (
    save_dtypes,
)
from ..ops import QuantizedWeight, quantize_weight
from ..ops._activations import as_activation
from ._attributes import WithOptions
from ._stored_form import (
    loading_entries,
    named,
    refuse_quantized_state,
    saved_entries,
)

_MATRICES = ("w_in", "w_out")
AnyLayer = TypeVar("AnyLayer", bound=Layer)


class Quantizable(WithOptions):
    """A `QuantizedWeight` is a plain attribute, since Paddle would cast a buffer and save it in
    kernel order. So this class moves, saves and loads it."""

    def _quantized_weights(self) -> dict[str, QuantizedWeight]:
        found = {name: self.__dict__.get(name) for name in _MATRICES}
        return {name: each for name, each in found.items() if isinstance(each, QuantizedWeight)}

    def _is_gated(self, matrix: str) -> bool:
        return matrix == "w_in" and as_activation(self.activation).gated

    def _replace(self, matrix: str, weight: QuantizedWeight) -> None:
        delattr(self, matrix)
        setattr(self, matrix, weight)

    def _exact_tensors(self) -> list[Tensor]:
        weights = self._quantized_weights().values()
        return [tensor for weight in weights for tensor in (weight.values, weight.scales)]

    def _state_entries(self, entries: StateDict, request: StateRequest) -> StateDict:
        prefix, loading, weights = request.prefix, request.loading, self._quantized_weights()
        if not weights:
            if loading:
                refuse_quantized_state(loading.state, prefix)
        elif request.for_export:  # The program reads kernel order.
            for name, weight in weights.items():
                entries[f"{prefix}{name}.ordered_values"] = weight.values
                entries[f"{prefix}{name}.ordered_scales"] = weight.scales
        elif loading:
            if not loading.use_structured_name:
                raise ValueError("a quantised layer loads only with use_structured_name=True")
            entries.update(loading_entries(weights, loading.state, prefix))
        else:
            if request.for_saving:
                self._refuse_save_dtype(format_named(weights["w_in"].format).scales_dtype)
            entries.update(saved_entries(weights, prefix))
        return super()._state_entries(entries, request)

    def _refuse_save_dtype(self, scales_dtype: str) -> None:
        """`amp.decorate` gives every layer a hook that casts all floats, our scales among them."""
        for dtype in save_dtypes(self):
            if scales_dtype in FLOATS and dtype != scales_dtype:
                raise ValueError(
                    f"amp.decorate's save_dtype={dtype} would cast a quantised layer's scales: "
                    f"pass None or {scales_dtype}"
                )


def quantized_copy(layer: AnyLayer, format: str, blocks: dict[str, Quantizable]) -> AnyLayer:
    """A deep copy for inference in which `blocks`, given by their prefixes, are quantised."""
    format_named(format)
    for prefix, block in blocks.items():
        for name, weight in block._quantized_weights().items():
            raise ValueError(f"{prefix}{name} is already in {weight.format}")
    # deepcopy takes whatever its memo holds for an object, so no unquantised matrix is copied.
    memo: dict[int, Any] = {}
    for prefix, block in blocks.items():
        for name in _MATRICES:
            w = getattr(block, name)
            memo[id(w)] = _quantized(prefix + name, w, format, block._is_gated(name))
    result = copy.deepcopy(layer, memo)
    for block in blocks.values():
        for name in _MATRICES:
            memo[id(block)]._replace(name, memo[id(getattr(block, name))])
    for parameter in result.parameters():
        if not is_filled(parameter):  # Paddle 2.6 would silently load nothing into it
            parameter.initialize()
    freeze(result)
    return result


def _quantized(name: str, w: Tensor, format: str, gated: bool) -> QuantizedWeight:
    check_tensor(name, w)
    if not is_filled(w):
        return empty_weight(format, w.shape, gated)
    try:
        weight = quantize_weight(w.detach(), format, gated=gated)
    except ValueError as error:
        raise ValueError(f"cannot quantise {name}: {error}") from None
    # On a GPU the op cannot raise, because it does not wait for its kernel.
    if not format_named(format).is_finite(weight.scales.numpy()).all():
        raise ValueError(f"cannot quantise {name}: w must be finite, got NaN or infinity")
    weight.values, weight.scales = named(weight.values), named(weight.scales)
    return weight


def empty_weight(format: str, shape: list[int], gated: bool) -> QuantizedWeight:
    """Ops refuse its values, which hold no memory. Its scales mark the device to load onto."""
    shapes, spec = QuantizedWeight.kernel_shapes(format, shape, gated=gated), format_named(format)
    values = unfilled_parameter(shapes.values, spec.values_dtype)
    scales = named(to_tensor(np.zeros(shapes.scales, spec.scales_dtype)))
    return QuantizedWeight(values, scales, format, shape, gated)


def freeze(layer: Layer) -> None:
    for parameter in layer.parameters():
        parameter.trainable = False
    for each in layer.sublayers(include_self=True):
        each.training = False  # `eval()` would also switch Paddle's global mode
