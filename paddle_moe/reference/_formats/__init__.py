"""The stored form of each weight format. Quantising is specified to the bit, so it is in float32.

A format is a module with two functions, whose weights are laid out as [..., out, in]:
- `quantize(w, gated)` gives the values and the scales.
- `dequantize(values, scales, inputs, gated)` gives the float64 weight that they stand for.

A format that also quantises the input of each GEMM has `round_rows(x)`, which gives that input.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from . import bf12, fp8, int4, int8, mxfp4

FORMATS = {"fp8": fp8, "int8": int8, "int4": int4, "mxfp4": mxfp4, "bf12": bf12}


def quantize_weight(w: ndarray, format: str, *, gated: bool = False) -> tuple[ndarray, ndarray]:
    """What `ops.quantize_weight(...).stored()` gives, for finite w."""
    return FORMATS[format].quantize(w.astype(np.float32).swapaxes(-1, -2), gated)


def dequantize_weight(
    values: ndarray, scales: ndarray, format: str, shape: Sequence[int], *, gated: bool = False
) -> ndarray:
    """The weight of `shape` that a stored form stands for."""
    return FORMATS[format].dequantize(values, scales, shape[-2], gated).swapaxes(-1, -2)
