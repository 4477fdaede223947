"""int8: codes from −127 to 127, with a scale for each output."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from ._groups import LEAST_SCALE


def quantize(w: ndarray, gated: bool) -> tuple[ndarray, ndarray]:
    scales = np.maximum(np.abs(w).max(axis=-1, keepdims=True) / np.float32(127), LEAST_SCALE)
    return np.rint(w / scales).astype(np.int8).view(np.uint8), scales


def dequantize(values: ndarray, scales: ndarray, inputs: int, gated: bool) -> ndarray:
    return values.view(np.int8).astype(np.float64) * scales
