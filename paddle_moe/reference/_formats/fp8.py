"""FP8: E4M3 values, with a scale for each block of 128 × 128 weights or 128 elements of a row."""

from __future__ import annotations

import ml_dtypes
import numpy as np
from numpy import ndarray

from ._groups import LEAST_SCALE, reduce_groups, repeat_scales

BLOCK = 128


def _scales(greatest: ndarray) -> ndarray:
    return np.maximum(greatest * (np.float32(1) / np.float32(448)), LEAST_SCALE)


def _to_e4m3(x: ndarray, row_scales: ndarray) -> ndarray:
    scaled = x * (np.float32(1) / repeat_scales(row_scales, BLOCK, x.shape[-1]))
    return np.clip(scaled, -448, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)


def quantize_rows(x: ndarray) -> tuple[ndarray, ndarray]:
    x = x.astype(np.float32)
    scales = _scales(reduce_groups(np.maximum, np.abs(x), BLOCK))
    return _to_e4m3(x, scales), scales


def dequantize_rows(values: ndarray, scales: ndarray) -> ndarray:
    numbers = values.view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    return numbers * repeat_scales(scales, BLOCK, values.shape[-1])


def round_rows(x: ndarray) -> ndarray:
    return dequantize_rows(*quantize_rows(x))


def _row_scales(scales: ndarray, outputs: int, gated: bool) -> ndarray:
    halves = np.split(scales, 1 + gated, -2)
    return np.concatenate([repeat_scales(h, BLOCK, outputs // len(halves), -2) for h in halves], -2)


def quantize(w: ndarray, gated: bool) -> tuple[ndarray, ndarray]:
    """In a gated weight, the gate and up halves have blocks of their own."""
    halves = np.split(reduce_groups(np.maximum, np.abs(w), BLOCK), 1 + gated, -2)
    scales = _scales(np.concatenate([reduce_groups(np.maximum, h, BLOCK, -2) for h in halves], -2))
    return _to_e4m3(w, _row_scales(scales, w.shape[-2], gated)), scales


def dequantize(values: ndarray, scales: ndarray, inputs: int, gated: bool) -> ndarray:
    return dequantize_rows(values, _row_scales(scales, values.shape[-2], gated))
