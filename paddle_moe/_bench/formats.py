"""What the weights' format changes in a case's limit and its check. None is unquantised."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from .._formats import FORMATS, Sizes
from ..reference import _formats as specification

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


def row_rounding(format: str | None) -> Callable[[np.ndarray], np.ndarray] | None:
    """How the format quantises a GEMM's input rows, or None if it quantises only the weights."""
    return getattr(specification.FORMATS[format], "round_rows", None) if format else None


def relative_gemm_rate(format: str | None) -> int:
    """Tensor cores are twice as fast when both operands have 8 bits.

    A format that leaves the rows in half precision dequantises its weights to match them.
    """
    return 2 if row_rounding(format) else 1
