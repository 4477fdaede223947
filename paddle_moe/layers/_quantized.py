"""Layers whose `w_in` and `w_out` may be quantised."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase
from paddle.nn import Layer

from .._dtypes import FLOATS, to_tensor
from .._formats import format_named
from ..ops import QuantizedWeight, quantize_weight
from ..ops._call import check_tensor
from ..ops._options import GATED_ACTIVATIONS
from ._attributes import WithOptions
from ._stored_form import (
    loading_entries,
    named,
    refuse_quantized_state,
    saved_entries,
    state_being_loaded,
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
        return matrix == "w_in" and self.activation in GATED_ACTIVATIONS

    def _replace(self, matrix: str, weight: QuantizedWeight) -> None:
        delattr(self, matrix)
        setattr(self, matrix, weight)

    def _apply(
        self, func: Callable[..., Tensor], device: Any, dtype: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Paddle's `to` and `amp.decorate` end here. Values and scales move, but stay exact."""
        super()._apply(func, device, dtype, *args, **kwargs)
        if device is None:
            return
        for weight in self._quantized_weights().values():
            for tensor in (weight.values, weight.scales):
                if tensor._is_initialized():
                    func(tensor, device, None, True)

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        use_hook: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """A parent's `state_dict`, `set_state_dict` and export all call this, and nothing else."""
        destination = OrderedDict() if destination is None else destination
        prefix, weights = structured_name_prefix, self._quantized_weights()
        loading = None if use_hook else self._state_being_loaded(prefix)
        if not weights:
            if loading:
                refuse_quantized_state(loading[0], prefix)
        elif include_non_persistable_buffer:  # for `jit.save`, whose program reads kernel order
            for name, weight in weights.items():
                destination[f"{prefix}{name}.ordered_values"] = weight.values
                destination[f"{prefix}{name}.ordered_scales"] = weight.scales
        elif loading:
            state, use_structured_name = loading
            if not use_structured_name:
                raise ValueError("a quantised layer loads only with use_structured_name=True")
            destination.update(loading_entries(weights, state, prefix))
        else:
            if use_hook:
                self._refuse_save_dtype(format_named(weights["w_in"].format).scales_dtype)
            destination.update(saved_entries(weights, prefix))
        return super()._state_dict_impl(
            destination,
            include_sublayers,
            prefix,
            include_non_persistable_buffer,
            use_hook,
            *args,
            **kwargs,
        )

    def _state_being_loaded(self, prefix: str) -> tuple[Mapping[str, Any], bool] | None:
        return state_being_loaded()

    def _refuse_save_dtype(self, scales_dtype: str) -> None:
        """`amp.decorate` gives every layer a hook that casts all floats, our scales among them."""
        for hook in self._state_dict_hooks.values() if scales_dtype in FLOATS else ():
            if (dtype := getattr(hook, "_save_dtype", scales_dtype)) != scales_dtype:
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
        if not parameter._is_initialized():  # Paddle 2.6 would silently load nothing into it
            parameter.initialize()
    freeze(result)
    return result


def _quantized(name: str, w: Tensor, format: str, gated: bool) -> QuantizedWeight:
    check_tensor(name, w)
    if not w._is_initialized():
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
    dtype = getattr(paddle, spec.values_dtype)
    values = EagerParamBase(shape=list(shapes.values), dtype=dtype, trainable=False)
    scales = named(to_tensor(np.zeros(shapes.scales, spec.scales_dtype)))
    return QuantizedWeight(values, scales, format, shape, gated)


def freeze(layer: Layer) -> None:
    for parameter in layer.parameters():
        parameter.trainable = False
    for each in layer.sublayers(include_self=True):
        each.training = False  # `eval()` would also switch Paddle's global mode
