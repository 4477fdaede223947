"""Quantised weights. What depends on the format is in `_formats`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paddle import Tensor

from .._dtypes import DTypeLike
from .._formats import Shapes, Sizes, format_named
from .._paddle.tracing import untraced
from ._call import call_op, check_tensors
from ._options import (
    GATED_ACTIVATIONS,
    MAX_EXPERTS,
    dtype_code,
    flag,
    positive_int,
)

_MAX_WIDTH = 2**28


class QuantizedWeight:
    """An experts' matrix [E, in, out], or a shared expert's [in, out], in a quantised format.

    Make one with `quantize_weight` or `from_stored`. The constructor only wraps its arguments.

    Attributes:
        values, scales: in the order that the kernels read. Save `stored()`, not these.
        shape: that of the unquantised weight.
        gated: whether `out` is a gate half and an up half, which share no scale.
    """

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

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format!r}, shape={list(self.shape)}, gated={self.gated})"

    @staticmethod
    def from_stored(
        values: Tensor, scales: Tensor, format: str, shape: Sequence[int], *, gated: bool = False
    ) -> QuantizedWeight:
        """The inverse of `stored`. The values may also have their own dtype, such as int8."""
        ordered = _convert("order_weight", [values, scales], format, shape, gated)
        return QuantizedWeight(ordered[0], ordered[1], format, shape, gated)

    def stored(self) -> tuple[Tensor, Tensor]:
        """Values and scales in the form that every release reads on every card.

        docs/quantization.md gives each format's shapes, and so does `stored_shapes`.
        """
        values, scales = self._converted("store_weight")
        return values, scales

    def dequantize(self, dtype: DTypeLike = "float32") -> Tensor:
        """Each value times its scale, as a tensor of `shape`."""
        return self._converted("dequantize_weight", dtype_code("dtype", dtype))[0]

    def _converted(self, op: str, *more: int) -> list[Tensor]:
        return _convert(op, [self.values, self.scales], self.format, self.shape, self.gated, more)

    @staticmethod
    def stored_shapes(format: str, shape: Sequence[int], *, gated: bool = False) -> Shapes:
        """The shapes of what `stored` returns."""
        stack, sizes = _checked_sizes(format, shape, gated)
        return Shapes(*(stack + each for each in format_named(format).stored_shapes(sizes)))

    @staticmethod
    def kernel_shapes(format: str, shape: Sequence[int], *, gated: bool = False) -> Shapes:
        """The shapes of `values` and `scales`."""
        stack, sizes = _checked_sizes(format, shape, gated)
        return Shapes(*(stack + each for each in format_named(format).kernel_shapes(sizes)))


def quantize_weight(w: Tensor, format: str, *, gated: bool = False) -> QuantizedWeight:
    """Quantises w [E, in, out] or [in, out], symmetrically, rounding to nearest even.

    Args:
        format: the name of one of the formats in docs/quantization.md.
        gated: true for the w_in of a gated activation.

    NaN or infinity in w raises ValueError, except on the GPU: there it makes its scale NaN.
    """
    check_tensors("quantize_weight", [w])
    values, scales = _convert("quantize_weight", [w], format, w.shape, gated)
    return QuantizedWeight.from_stored(values, scales, format, w.shape, gated=gated)


def unpacked(w: Tensor | QuantizedWeight) -> Any:
    """For a call to an untraced function: SOT finds tensors in a dict, but not in an object."""
    if not isinstance(w, QuantizedWeight):
        return w
    return {
        "values": w.values,
        "scales": w.scales,
        "format": w.format,
        "shape": w.shape,
        "gated": w.gated,
    }


def packed(w: Any) -> Any:
    """The inverse of `unpacked`."""
    return QuantizedWeight(**w) if isinstance(w, dict) else w


def matrix_options(
    w_in: object, w_out: object, activation: str | None, *, shared: bool = False
) -> list[int]:
    """Checks that two weights make a quantised feed-forward block. Returns its format, H and I."""
    owner = "the shared expert's " if shared else ""
    if not (isinstance(w_in, QuantizedWeight) and isinstance(w_out, QuantizedWeight)):
        raise TypeError(
            f"{owner}w_in and w_out must both be quantised or neither, "
            f"got {type(w_in).__name__} and {type(w_out).__name__}"
        )
    if w_in.format != w_out.format:
        raise ValueError(
            f"{owner}w_in and w_out must have one format, got {w_in.format} and {w_out.format}"
        )
    gated = activation in GATED_ACTIVATIONS
    if w_in.gated != gated:
        raise ValueError(
            f"{owner}w_in must be quantised with gated={gated} for the activation {activation}"
        )
    if w_out.gated:
        raise ValueError(f"{owner}w_out must be quantised with gated=False")
    if len(w_out.shape) != (2 if shared else 3):
        layout = "[I, H]" if shared else "[E, I, H]"
        raise ValueError(f"{owner}w_out must have shape {layout}, got {list(w_out.shape)}")
    *stack, inner, hidden = map(int, w_out.shape)
    if w_in.shape != (expected := (*stack, hidden, inner * (1 + gated))):
        raise ValueError(
            f"{owner}w_in must have shape {list(expected)} to match w_out {list(w_out.shape)}, "
            f"got {list(w_in.shape)}"
        )
    return [format_named(w_in.format).code, hidden, inner]


def size_options(
    experts: tuple[QuantizedWeight, QuantizedWeight, str | None],
    shared: tuple[QuantizedWeight, QuantizedWeight, str | None] | None = None,
) -> list[int]:
    """The int options of `quantized_layer` that come before those of `layer`.

    Each argument is w_in, w_out and the activation. Without `shared`, the shared expert is absent
    or unquantised. The result depends on no tensor, so it may be kept.
    """
    of_shared = [0, 0, 0] if shared is None else matrix_options(*shared, shared=True)
    return [*matrix_options(*experts), *of_shared]


def _checked_options(format: str, shape: Sequence[int], gated: bool) -> list[int]:
    """The int options of custom_ops/ops/quantized_weight.cc."""
    code = format_named(format).code
    if len(shape) not in (2, 3):
        raise ValueError(f"a weight must have shape [E, in, out] or [in, out], got {list(shape)}")
    experts = positive_int("the number of experts", shape[0], MAX_EXPERTS) if len(shape) == 3 else 0
    depth = positive_int("a weight's inputs", shape[-2], _MAX_WIDTH)
    outputs = positive_int("a weight's outputs", shape[-1], _MAX_WIDTH)
    if flag("gated", gated) and outputs % 2:
        raise ValueError(f"a gated weight must have an even last size, got {list(shape)}")
    return [code, experts, depth, outputs, int(gated)]


def _checked_sizes(format: str, shape: Sequence[int], gated: bool) -> tuple[tuple[int, ...], Sizes]:
    """The axis E if there is one, and the sizes of one expert's matrix."""
    _, experts, inputs, outputs, is_gated = _checked_options(format, shape, gated)
    return (experts,) if experts else (), Sizes(inputs, outputs, 1 + is_gated)


@untraced
def _convert(
    op: str,
    inputs: Sequence[Tensor],
    format: str,
    shape: Sequence[int],
    gated: bool,
    more_options: Sequence[int] = (),
) -> list[Tensor]:
    """The results are constants, like a weight that was loaded."""
    outputs: list[Tensor] = call_op(
        op, inputs, [*_checked_options(format, shape, gated), *more_options]
    )
    for output in outputs:
        output.stop_gradient = True
    return outputs
