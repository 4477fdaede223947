"""What the weights' format changes in a case's limit and its check. None is unquantised."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import ops
from .._dtypes import to_numpy
from .._formats import FORMATS, Sizes
from ..reference import _formats as specification
from .data import Matrices, Values, sliced

FLAGS = {"none": None, **{name: name for name in FORMATS}}


def matrix_bytes(format: str | None, itemsize: int, inputs: int, outputs: int) -> int:
    """Values and scales, without the padding that a kernel may add."""
    if format is None:
        return inputs * outputs * itemsize
    found = FORMATS[format]
    values, scales = map(math.prod, found.stored_shapes(Sizes(inputs, outputs, halves=1)))
    if format.endswith("_zp"):
        values -= scales // 2  # The stored form has a byte for a zero point, and the kernels half.
    scale_size = np.dtype(found.scales_dtype).itemsize if found.scales_dtype else itemsize
    return values * np.dtype(found.values_dtype).itemsize + scales * scale_size


class _Dequantized:
    """What a quantised stack stands for, an expert at a time: the whole may not fit in float32."""

    def __init__(self, stack: Values, format: str, gated: bool) -> None:
        self._stack, self._format, self._gated = stack.tensor, format, gated
        self.shape = stack.exact.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, expert: int) -> np.ndarray:
        # One expert alone gets the same codes.
        alone = sliced(self._stack, int(expert))
        return to_numpy(ops.quantize_weight(alone, self._format, gated=self._gated).dequantize())[0]


def exact_weights(matrices: Matrices, format: str | None) -> tuple[Any, Any]:
    """w_in and w_out for the reference, to be indexed by an expert."""
    w_in, w_out = matrices
    if format is None:
        return w_in.exact, w_out.exact
    return _Dequantized(w_in, format, gated=True), _Dequantized(w_out, format, gated=False)


def row_rounding(format: str | None) -> Callable[[np.ndarray], np.ndarray] | None:
    """How the format quantises a GEMM's input rows, or None if it quantises only the weights."""
    return getattr(specification.FORMATS[format], "round_rows", None) if format else None


def relative_gemm_rate(format: str | None) -> int:
    """Tensor cores are twice as fast when both operands have 8 bits.

    A format that leaves the rows in half precision dequantises its weights to match them.
    """
    return 2 if row_rounding(format) else 1
