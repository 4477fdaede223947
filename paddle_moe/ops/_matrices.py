"""How an expert matrix, quantised or not, becomes the inputs and options of an op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from paddle import Tensor

from .._dtypes import DTypeLike
from .._formats import format_named
from ._activations import as_activation


class QuantizedMatrix:
    """What an op needs of a `QuantizedWeight`, which adds the conversions."""

    def __init__(
        self,
        values: Tensor,
        scales: Tensor,
        format: str,
        shape: Sequence[int],
        gated: bool = False,
    ) -> None:
        self.values, self.scales = values, scales
        self.format, self.shape, self.gated = format, tuple(shape), gated


ExpertMatrix: TypeAlias = "Tensor | QuantizedMatrix"
# For each quantised feed-forward block: the prefix of its names, and then the format, shape and
# `gated` of its w_in and of its w_out. It holds no tensor, so a cache may keep it.
Layouts = tuple[tuple[str, tuple[Any, ...], tuple[Any, ...]], ...]

_BLOCKS = (
    ("", "w_in", "w_out", "w_in_scales", "w_out_scales"),
    ("shared_", "shared_w_in", "shared_w_out", "shared_w_in_scales", "shared_w_out_scales"),
)
SCALES = {name: f"{name}_scales" for block in _BLOCKS for name in block[1:3]}


def fp8_pair(argument: str, pair: object) -> tuple[Tensor, ...]:
    if not isinstance(pair, tuple) or len(pair) != 2:
        came = f"{len(pair)} items" if isinstance(pair, tuple) else type(pair).__name__
        raise TypeError(f"in FP8, {argument} must be a tuple (values, scales), got {came}")
    return pair


def fp8_out_dtype(x: object, out_dtype: DTypeLike) -> DTypeLike:
    """The result's dtype if x is an FP8 pair, and otherwise None: the result is then like x."""
    if isinstance(x, tuple):
        return "bfloat16" if out_dtype is None else out_dtype
    if out_dtype is not None:
        raise ValueError(f"out_dtype must be None unless x is an FP8 pair, got {out_dtype}")
    return None


def unpack_matrices(inputs: dict[str, Any]) -> Layouts:
    """Replaces each `QuantizedMatrix` in `inputs` by its values, and adds its scales.

    SOT must trace this function, because it finds no tensor inside an object.
    """
    layouts: Layouts = ()
    for prefix, name_in, name_out, scales_in, scales_out in _BLOCKS:
        if name_in not in inputs:
            break
        w_in, w_out = inputs[name_in], inputs[name_out]
        if isinstance(w_in, QuantizedMatrix) and isinstance(w_out, QuantizedMatrix):
            inputs[name_in], inputs[scales_in] = w_in.values, w_in.scales
            inputs[name_out], inputs[scales_out] = w_out.values, w_out.scales
            layout_in = w_in.format, w_in.shape, w_in.gated
            layouts += ((prefix, layout_in, (w_out.format, w_out.shape, w_out.gated)),)
        elif isinstance(w_in, QuantizedMatrix) or isinstance(w_out, QuantizedMatrix):
            raise TypeError(
                f"{name_in} and {name_out} must both be quantised or neither, "
                f"got {type(w_in).__name__} and {type(w_out).__name__}"
            )
        else:
            inputs[scales_in] = inputs[scales_out] = None
    return layouts


def matrix_options(layouts: Layouts, settings: dict[str, Any], stacked: bool) -> dict[str, int]:
    """Checks that each two matrices make a feed-forward block. Returns its format, H and I.

    `stacked` says whether the block without a prefix has an axis E.
    """
    options = {}
    for prefix, (format, shape_in, gated_in), (format_out, shape_out, gated_out) in layouts:
        shared = bool(prefix) or not stacked
        owner = "the shared expert's " if shared else ""
        activation = as_activation(settings[prefix + "activation"])
        if format != format_out:
            raise ValueError(
                f"{owner}w_in and w_out must have one format, got {format} and {format_out}"
            )
        if gated_in != activation.gated:
            raise ValueError(
                f"{owner}w_in must be quantised with gated={activation.gated} for the activation "
                f"{activation.name}"
            )
        if gated_out:
            raise ValueError(f"{owner}w_out must be quantised with gated=False")
        if len(shape_out) != (2 if shared else 3):
            axes = "[I, H]" if shared else "[E, I, H]"
            raise ValueError(f"{owner}w_out must have shape {axes}, got {list(shape_out)}")
        *stack, intermediate, hidden = map(int, shape_out)
        if shape_in != (expected := (*stack, hidden, intermediate * (1 + activation.gated))):
            raise ValueError(
                f"{owner}w_in must have shape {list(expected)} to match w_out {list(shape_out)}, "
                f"got {list(shape_in)}"
            )
        options[prefix + "format"] = format_named(format).code
        options[prefix + "hidden_size"] = hidden
        options[prefix + "intermediate_size"] = intermediate
    return options
