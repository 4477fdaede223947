"""The part of `paddle_moe.reference` that concerns FP8, int8 and int4.

Quantising is specified to the bit, so it is in float32. Weights are in the stored form.
"""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import numpy as np
from numpy import ndarray

__all__ = [
    "dequantize_rows",
    "dequantize_weight",
    "fp8_fused_experts",
    "quantize_rows",
    "quantize_weight",
]

_BLOCK = 128
_LEAST_SCALE = np.finfo(np.float32).tiny


def _fp8_scales(greatest: ndarray) -> ndarray:
    return np.maximum(greatest * (np.float32(1) / np.float32(448)), _LEAST_SCALE)


def _to_e4m3(x: ndarray, scales: ndarray) -> ndarray:
    scaled = np.clip(x * (np.float32(1) / scales), -448, 448)
    return scaled.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)


def _from_e4m3(values: ndarray) -> ndarray:
    return values.view(ml_dtypes.float8_e4m3fn).astype(np.float64)


def _reduce(function: np.ufunc, x: ndarray, size: int, axis: int) -> ndarray:
    """Over each run of `size` along an axis."""
    return function.reduceat(x, np.arange(0, x.shape[axis], size), axis)


def _spread(scales: ndarray, size: int, axis: int, length: int) -> ndarray:
    return scales.take(np.arange(length) // size, axis)


def quantize_rows(x: ndarray) -> tuple[ndarray, ndarray]:
    x = x.astype(np.float32)
    scales = _fp8_scales(_reduce(np.maximum, np.abs(x), _BLOCK, -1))
    return _to_e4m3(x, _spread(scales, _BLOCK, -1, x.shape[-1])), scales


def dequantize_rows(values: ndarray, scales: ndarray) -> ndarray:
    return _from_e4m3(values) * _spread(scales, _BLOCK, -1, values.shape[-1])


def _scale_span(format: str, depth: int) -> tuple[int, int]:
    """The outputs and the inputs that share a scale."""
    return {"fp8": (_BLOCK, _BLOCK), "int8": (1, depth), "int4": (1, _BLOCK)}[format]


def _scale_of_each(scales: ndarray, format: str, shape: Sequence[int], gated: bool) -> ndarray:
    """[..., out, in], for a weight of `shape` [..., in, out]."""
    rows, columns = _scale_span(format, shape[-2])
    halves = [
        _spread(half, rows, -2, shape[-1] // (1 + gated))
        for half in np.split(scales, 1 + gated, -2)
    ]
    return _spread(np.concatenate(halves, -2), columns, -1, shape[-2])


def _weight_scales(half: ndarray, format: str) -> ndarray:
    rows, columns = _scale_span(format, half.shape[-1])
    least, most = (
        _reduce(bound, _reduce(bound, half, columns, -1), rows, -2)
        for bound in (np.minimum, np.maximum)
    )
    extreme = np.where(-least >= most, least, most)
    if format == "fp8":
        return _fp8_scales(np.abs(extreme))
    scales = np.abs(extreme) / np.float32(127) if format == "int8" else extreme / np.float32(-8)
    return np.where(np.abs(scales) < _LEAST_SCALE, _LEAST_SCALE, scales)


def quantize_weight(w: ndarray, format: str, *, gated: bool = False) -> tuple[ndarray, ndarray]:
    """What `ops.quantize_weight(...).stored()` gives, for finite w."""
    rows = w.astype(np.float32).swapaxes(-1, -2)
    halves = np.split(rows, 1 + gated, -2)
    scales = np.concatenate([_weight_scales(half, format) for half in halves], -2)
    each = _scale_of_each(scales, format, w.shape, gated)
    if format == "fp8":
        return _to_e4m3(rows, each), scales
    codes = np.rint(rows / each).astype(np.int8)
    if format == "int8":
        return codes.view(np.uint8), scales
    nibbles = np.minimum(codes, 7).view(np.uint8) & 15
    nibbles = np.pad(nibbles, [(0, 0)] * (w.ndim - 1) + [(0, w.shape[-2] % 2)])
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4, scales


def dequantize_weight(
    values: ndarray, scales: ndarray, format: str, shape: Sequence[int], *, gated: bool = False
) -> ndarray:
    """The weight of `shape` that a stored form stands for."""
    if format == "fp8":
        numbers = _from_e4m3(values)
    elif format == "int8":
        numbers = values.view(np.int8).astype(np.float64)
    else:
        nibbles = np.stack([values & 15, values >> 4 & 15], -1).reshape(*values.shape[:-1], -1)
        numbers = (nibbles[..., : shape[-2]] ^ 8).astype(np.float64) - 8
    return (numbers * _scale_of_each(scales, format, shape, gated)).swapaxes(-1, -2)


def fp8_fused_experts(
    x: ndarray,
    expert_ids: ndarray,
    weights: ndarray,
    w_in: ndarray,
    w_out: ndarray,
    b_in: ndarray | None = None,
    b_out: ndarray | None = None,
    activation: str | None = "swiglu",
) -> ndarray:
    """`fused_experts` on dequantised FP8 weights: each product's input is rounded to x's dtype,
    and then quantised by rows."""
    from .reference import _experts  # which imports this module

    def rounded(rows: ndarray) -> ndarray:
        return dequantize_rows(*quantize_rows(rows.astype(x.dtype)))

    return _experts(x, expert_ids, weights, (w_in, w_out), (b_in, b_out), activation, rounded)
