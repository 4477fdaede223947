"""FP8: E4M3 values, with a scale for each block or output of a weight, or 128 elements of a row."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy import ndarray

from ._groups import LEAST_SCALE, reduce_groups, repeat_scales

BLOCK = 128


def _scales(greatest: ndarray, ue8m0: bool) -> ndarray:
    scales = np.maximum(greatest * (np.float32(1) / np.float32(448)), LEAST_SCALE)
    return (
        np.exp2(np.ceil(np.log2(scales, dtype=np.float64))).astype(np.float32) if ue8m0 else scales
    )


def _to_e4m3(x: ndarray, row_scales: ndarray) -> ndarray:
    scaled = x * (np.float32(1) / repeat_scales(row_scales, BLOCK, x.shape[-1]))
    return np.clip(scaled, -448, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)


def quantize_rows(x: ndarray, *, ue8m0: bool = False) -> tuple[ndarray, ndarray]:
    x = x.astype(np.float32)
    scales = _scales(reduce_groups(np.maximum, np.abs(x), BLOCK), ue8m0)
    return _to_e4m3(x, scales), scales


def dequantize_rows(values: ndarray, scales: ndarray) -> ndarray:
    numbers = values.view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    return numbers * repeat_scales(scales, BLOCK, values.shape[-1])


@dataclass(frozen=True)
class Fp8:
    per_output: bool = False
    ue8m0: bool = False

    def round_rows(self, x: ndarray) -> ndarray:
        return dequantize_rows(*quantize_rows(x, ue8m0=self.ue8m0))

    def quantize(self, w: ndarray, gated: bool) -> tuple[ndarray, ndarray]:
        """In a gated weight, the gate and up halves have blocks of their own."""
        if self.per_output:
            greatest = np.abs(w).max(axis=-1, keepdims=True)
        else:
            halves = np.split(reduce_groups(np.maximum, np.abs(w), BLOCK), 1 + gated, -2)
            greatest = np.concatenate([reduce_groups(np.maximum, h, BLOCK, -2) for h in halves], -2)
        scales = _scales(greatest, self.ue8m0)
        return _to_e4m3(w, self._row_scales(scales, w.shape, gated)), scales

    def dequantize(self, values: ndarray, scales: ndarray, inputs: int, gated: bool) -> ndarray:
        return dequantize_rows(values, self._row_scales(scales, values.shape, gated))

    def _row_scales(self, scales: ndarray, shape: tuple[int, ...], gated: bool) -> ndarray:
        if self.per_output:
            return scales.repeat(-(-shape[-1] // BLOCK), -1)
        halves = np.split(scales, 1 + gated, -2)
        rows = shape[-2] // len(halves)
        return np.concatenate([repeat_scales(half, BLOCK, rows, -2) for half in halves], -2)
