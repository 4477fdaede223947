"""Layers whose `w_in` and `w_out` may be quantised, and their entries in a state dict.

Every later release must read those entries unchanged.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

from .._dtypes import FLOATS, DTypeLike, to_numpy, to_tensor
from .._formats import FORMATS, format_named
from .._paddle.layer import Slot, StateDict, StateRequest, default_dtype
from .._paddle.tensors import check_tensor, is_filled, unfilled_parameter
from .._paddle.training import save_dtypes
from ..ops import QuantizedWeight, quantize_weight
from ..ops._activations import as_activation
from ..ops._lora import ADAPTER_NAMES
from ._attributes import WithGemmOptions
from ._entries import check_entry, on_device
from ._parameters import parameter_from

VERSION = 1
_HEADER = ("quant_version", "quant_format")

Weights = Mapping[str, QuantizedWeight]

_MATRICES = ("w_in", "w_out")
AnyLayer = TypeVar("AnyLayer", bound=Layer)


class Quantizable(WithGemmOptions):
    """Moves, saves and loads its quantised weights itself.

    They are plain attributes, because Paddle would cast a buffer, and save it in kernel order.
    """

    def _quantized_weights(self) -> dict[str, QuantizedWeight]:
        found = {name: self.__dict__.get(name) for name in _MATRICES}
        return {name: each for name, each in found.items() if isinstance(each, QuantizedWeight)}

    def _is_gated(self, matrix: str) -> bool:
        return matrix == "w_in" and as_activation(self.activation).gated

    def _replace(self, matrix: str, weight: QuantizedWeight | Tensor) -> None:
        delattr(self, matrix)
        setattr(self, matrix, weight)

    def _dequantize(self) -> None:
        """Turns the quantised matrices, if there are any, into frozen parameters."""
        dtype, weights = default_dtype(self), self._quantized_weights()
        for name, values in {n: each.dequantize(dtype) for n, each in weights.items()}.items():
            self._replace(name, parameter_from(self, name, values, False))
        self._mark_parameters()

    def _mark_parameters(self) -> None:
        """Runs after the layer has gained parameters."""

    def _own_part(self, state: Mapping[str, Any], prefix: str) -> Mapping[str, Any]:
        """`state` without what other ranks hold."""
        return state

    def _whole_shape(self, matrix: str) -> list[int]:
        """The shape that a matrix has with all of its width."""
        return list(getattr(self, matrix).shape)

    def _quantized_matrix(self, matrix: str, key: str, w: Tensor, format: str) -> QuantizedWeight:
        """`w` is what this layer holds of `matrix`. Errors call it `key`."""
        return checked_quantization(key, w, format, self._is_gated(matrix))

    def _exact_tensors(self) -> list[Tensor]:
        weights = self._quantized_weights().values()
        fixed = [each.scales for each in weights if FORMATS[each.format].scales_dtype]
        return [each.values for each in weights] + fixed

    def _unregistered_floats(self) -> list[Tensor]:
        weights = self._quantized_weights().values()
        return [each.scales for each in weights if not FORMATS[each.format].scales_dtype]

    def _state_entries(self, entries: StateDict, request: StateRequest) -> StateDict:
        prefix, loading, weights = request.prefix, request.loading, self._quantized_weights()
        if not weights:
            if loading:
                _refuse_quantized_state(loading.state, prefix)
        elif request.for_export:  # The program reads kernel order.
            for name, weight in weights.items():
                entries[f"{prefix}{name}.ordered_values"] = weight.values
                entries[f"{prefix}{name}.ordered_scales"] = weight.scales
        elif loading:
            if not loading.use_structured_name:
                raise ValueError("a quantised layer loads only with use_structured_name=True")
            entries.update(_loading_entries(weights, loading.state, prefix))
        else:
            if request.for_saving:
                self._refuse_save_dtype(_scales_dtype(weights["w_in"]))
            entries.update(_saved_entries(weights, prefix))
        return super()._state_entries(entries, request)

    def _refuse_save_dtype(self, scales_dtype: str) -> None:
        """`amp.decorate` gives every layer a hook that casts all floats, our scales among them."""
        for dtype in save_dtypes(self):
            if scales_dtype in FLOATS and dtype != scales_dtype:
                raise ValueError(
                    f"amp.decorate's save_dtype={dtype} would cast a quantised layer's scales: "
                    f"pass None or {scales_dtype}"
                )


def _scales_dtype(weight: QuantizedWeight) -> str:
    return FORMATS[weight.format].scales_dtype_for(weight.scales.dtype)


def quantized_copy(layer: AnyLayer, format: str, blocks: dict[str, Quantizable]) -> AnyLayer:
    """A frozen deep copy in which `blocks`, given by their prefixes, are quantised."""
    format_named(format)
    for prefix, block in blocks.items():
        for name, weight in block._quantized_weights().items():
            raise ValueError(f"{prefix}{name} is already in {weight.format}")
    # deepcopy takes whatever its memo holds for an object, so no unquantised matrix is copied.
    memo: dict[int, Any] = {}
    for prefix, block in blocks.items():
        for name in _MATRICES:
            w = getattr(block, name)
            memo[id(w)] = block._quantized_matrix(name, prefix + name, w, format)
    result = copy.deepcopy(layer, memo)
    for block in blocks.values():
        for name in _MATRICES:
            memo[id(block)]._replace(name, memo[id(getattr(block, name))])
    for parameter in result.parameters():
        if not is_filled(parameter):  # Paddle 2.6 would silently load nothing into it
            parameter.initialize()
    trained = [p for n, p in result.named_parameters() if n.endswith(ADAPTER_NAMES) and p.trainable]
    freeze(result)
    for adapter in trained:
        adapter.trainable = True
    return result


def checked_quantization(name: str, w: Tensor, format: str, gated: bool) -> QuantizedWeight:
    check_tensor(name, w)
    try:
        if not is_filled(w):
            format_named(format).check_weight_dtype(w.dtype)
            return empty_weight(format, w.shape, gated, w.dtype)
        weight = quantize_weight(w.detach(), format, gated=gated)
    except ValueError as error:
        raise ValueError(f"cannot quantise {name}: {error}") from None
    # On a GPU the op cannot raise, because it does not wait for its kernel.
    if not format_named(format).is_finite(to_numpy(weight.scales)).all():
        raise ValueError(f"cannot quantise {name}: w must be finite, got NaN or infinity")
    weight.values, weight.scales = _named(weight.values), _named(weight.scales)
    return weight


def empty_weight(
    format: str, shape: list[int], gated: bool, dtype: DTypeLike, place: Any = None
) -> QuantizedWeight:
    """A weight to load into. Its values hold no memory yet, and its scales mark the device."""
    shapes, spec = QuantizedWeight.kernel_shapes(format, shape, gated=gated), format_named(format)
    values = unfilled_parameter(shapes.values, spec.values_dtype)
    scales = _named(to_tensor(np.zeros(shapes.scales, spec.scales_dtype_for(dtype)), place))
    return QuantizedWeight(values, scales, format, shape, gated)


def freeze(layer: Layer) -> None:
    for parameter in layer.parameters():
        parameter.trainable = False
    for each in layer.sublayers(include_self=True):
        each.training = False  # `eval()` would also switch Paddle's global mode


def _saved_entries(weights: Weights, prefix: str) -> dict[str, Tensor]:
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


def _refuse_quantized_state(state: Mapping[str, Any], prefix: str) -> None:
    if prefix + _HEADER[0] in state:
        raise ValueError(
            f"{prefix}w_in is quantised in the state dict, but not in the layer: "
            "load it into the result of quantize()"
        )


def _loading_entries(weights: Weights, state: Mapping[str, Any], prefix: str) -> dict[str, Slot]:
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
        expected[f"{prefix}{name}.scales"] = _scales_dtype(weight), shapes.scales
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
    check_entry(key, entry)
    wanted = getattr(paddle, dtype) if isinstance(entry, Tensor) else np.dtype(dtype)
    is_bits = dtype == "bfloat16" and isinstance(entry, np.ndarray) and entry.dtype == np.uint16
    if (entry.dtype != wanted and not is_bits) or tuple(entry.shape) != shape:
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
    values, scales = (on_device(place, each) for each in (values, scales))
    new = QuantizedWeight.from_stored(
        values, scales, weight.format, weight.shape, gated=weight.gated
    )
    copy_weight(weight, new)


def copy_weight(weight: QuantizedWeight, new: QuantizedWeight) -> None:
    weight.scales.copy_(new.scales, True)
    if is_filled(weight.values):
        weight.values.copy_(new.values, True)
    else:
        weight.values = _named(new.values)


def _named(tensor: Tensor) -> Tensor:
    """A traced program knows a layer's tensors by their names."""
    tensor.name = paddle.utils.unique_name.generate("quantized_weight")
    return tensor
