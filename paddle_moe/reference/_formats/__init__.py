"""The stored form of each weight format. Quantising is specified to the bit, so it is in float32.

A format is a module or an object with two functions, whose weights are laid out as [..., out, in]:
- `quantize(w, gated)` gives the values and the scales.
- `dequantize(values, scales, inputs, gated)` gives the float64 weight that they stand for.

A format that also quantises the input of each GEMM has `round_rows(x)`, which gives that input.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from ..._formats import variant_of
from ..._formats.grouped_int4 import VARIANTS
from . import bf12, int4, int8, mxfp4
from .fp8 import Fp8
from .grouped_int4 import GroupedInt4

FORMATS: dict[str, Any] = {
    "fp8": Fp8(),
    "int8": int8,
    "int4": int4,
    "mxfp4": mxfp4,
    "bf12": bf12,
    **{each.name: GroupedInt4(*variant) for variant, each in VARIANTS.items()},
    "fp8_per_output": Fp8(per_output=True),
    "fp8_ue8m0": Fp8(ue8m0=True),
}


def quantize_weight(
    w: ndarray,
    format: str,
    *,
    gated: bool = False,
    group_size: int | None = None,
    zero_point: bool = False,
) -> tuple[ndarray, ndarray]:
    """What `ops.quantize_weight(...).stored()` gives, for finite w."""
    chosen = FORMATS[variant_of(format, group_size, zero_point)]
    if w.itemsize != 2 or not isinstance(chosen, GroupedInt4):  # whose scales have w's dtype
        w = w.astype(np.float32)
    return chosen.quantize(w.swapaxes(-1, -2), gated)


def dequantize_weight(
    values: ndarray, scales: ndarray, format: str, shape: Sequence[int], *, gated: bool = False
) -> ndarray:
    """The weight of `shape` that a stored form stands for."""
    return FORMATS[format].dequantize(values, scales, shape[-2], gated).swapaxes(-1, -2)
