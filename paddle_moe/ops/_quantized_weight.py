"""Quantised weights. What depends on the format is in `_formats`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paddle import Tensor

from .._dtypes import DTypeLike, float_name
from .._formats import Shapes, Sizes, format_named, variant_of
from .._paddle.tensors import check_tensor
from .._paddle.tracing import keeps_defaults, untraced
from ._arguments import MAX_EXPERTS, flag, positive_int
from ._dispatch import call_op
from ._matrices import QuantizedMatrix

_MAX_WIDTH = 2**28


class QuantizedWeight(QuantizedMatrix):
    """An experts' matrix [E, in, out], or a shared expert's [in, out], in a quantised format.

    Make one with `quantize_weight` or `from_stored`. The constructor only wraps its arguments.

    Attributes:
        values, scales: in the order that the kernels read. Save `stored()`, not these.
        shape: that of the unquantised weight.
        gated: whether `out` is a gate half and an up half, which share no scale.
    """

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format!r}, shape={list(self.shape)}, gated={self.gated})"

    @staticmethod
    @keeps_defaults
    def from_stored(
        values: Tensor, scales: Tensor, format: str, shape: Sequence[int], *, gated: bool = False
    ) -> QuantizedWeight:
        """The inverse of `stored`. The values may also have their own dtype, such as int8."""
        stored = {"values": values, "scales": scales}
        values, scales = _convert("order_weight", stored, format, shape, gated, {})
        return QuantizedWeight(values, scales, format, shape, gated)

    def stored(self) -> tuple[Tensor, Tensor]:
        """Values and scales in the form that every release reads on every card.

        docs/quantization.md gives each format's shapes, and so does `stored_shapes`.
        """
        values, scales = self._converted("store_weight", {})
        return values, scales

    def dequantize(self, dtype: DTypeLike = "float32") -> Tensor:
        """The weight that the values stand for, as a tensor of `shape`."""
        return self._converted("dequantize_weight", {"dtype": float_name(dtype)})[0]

    def _converted(self, op: str, settings: dict[str, Any]) -> list[Tensor]:
        inputs = {"values": self.values, "scales": self.scales}
        return _convert(op, inputs, self.format, self.shape, self.gated, settings)

    @staticmethod
    @keeps_defaults
    def stored_shapes(format: str, shape: Sequence[int], *, gated: bool = False) -> Shapes:
        """The shapes of what `stored` returns."""
        stack, sizes = _checked_sizes(shape, gated)
        return Shapes(*(stack + each for each in format_named(format).stored_shapes(sizes)))

    @staticmethod
    @keeps_defaults
    def kernel_shapes(format: str, shape: Sequence[int], *, gated: bool = False) -> Shapes:
        """The shapes of `values` and `scales`."""
        stack, sizes = _checked_sizes(shape, gated)
        return Shapes(*(stack + each for each in format_named(format).kernel_shapes(sizes)))


@keeps_defaults
def quantize_weight(
    w: Tensor,
    format: str,
    *,
    gated: bool = False,
    group_size: int | None = None,
    zero_point: bool = False,
) -> QuantizedWeight:
    """Quantises w [E, in, out] or [in, out], rounding to nearest even.

    Args:
        format: the name of one of the formats in docs/quantization.md.
        gated: true for the w_in of a gated activation.
        group_size, zero_point: for int4, the inputs that share a scale (32, 64 or by default 128),
            and whether they have a zero point too.

    NaN or infinity in w raises ValueError, except on the GPU: there it makes its scale NaN.
    """
    check_tensor("w", w)
    format = variant_of(format, group_size, zero_point)
    format_named(format).check_weight_dtype(w.dtype)
    values, scales = _convert("quantize_weight", {"w": w}, format, w.shape, gated, {})
    return QuantizedWeight.from_stored(values, scales, format, w.shape, gated=gated)


def _checked_sizes(shape: Sequence[int], gated: bool) -> tuple[tuple[int, ...], Sizes]:
    """The axis E if there is one, and the sizes of one expert's matrix."""
    if len(shape) not in (2, 3):
        raise ValueError(f"a weight must have shape [E, in, out] or [in, out], got {list(shape)}")
    stack = tuple(positive_int("the number of experts", each, MAX_EXPERTS) for each in shape[:-2])
    inputs = positive_int("a weight's inputs", shape[-2], _MAX_WIDTH)
    outputs = positive_int("a weight's outputs", shape[-1], _MAX_WIDTH)
    if flag("gated", gated) and outputs % 2:
        raise ValueError(f"a gated weight must have an even last size, got {list(shape)}")
    return stack, Sizes(inputs, outputs, 2 if gated else 1)


def weight_settings(format: str, shape: Sequence[int], gated: bool) -> dict[str, Any]:
    """What tells an op about one quantised weight."""
    stack, sizes = _checked_sizes(shape, gated)
    return {
        "format": format,
        "experts": stack[0] if stack else 0,
        "inputs": sizes.inputs,
        "outputs": sizes.outputs,
        "gated": gated,
    }


@untraced
def _convert(
    op: str,
    inputs: dict[str, Tensor],
    format: str,
    shape: Sequence[int],
    gated: bool,
    more_settings: dict[str, Any],
) -> list[Tensor]:
    """The results are constants, like a weight that was loaded."""
    settings = weight_settings(format, shape, gated)
    outputs: list[Tensor] = call_op(op, inputs, settings | more_settings)
    for output in outputs:
        output.stop_gradient = True
    return outputs
