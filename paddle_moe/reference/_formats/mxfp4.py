"""MXFP4: E2M1 codes, with a power of two for each group of 32 inputs."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from ._groups import pack_nibbles, reduce_groups, repeat_scales, unpack_nibbles

GROUP = 32
# What each code, and each byte of the scales, stands for. A code's highest bit is its sign.
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_NUMBERS = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_FACTORS = np.append(2.0 ** np.arange(-127, 128), np.nan)


def quantize(w: ndarray, gated: bool) -> tuple[ndarray, ndarray]:
    """A group gets the least scale that clips none of its weights. Ties go to the even code."""
    greatest = reduce_groups(np.maximum, np.abs(w), GROUP)
    scales = np.searchsorted(6 * _FACTORS, greatest).astype(np.uint8)
    sizes = np.abs(w) / repeat_scales(_FACTORS[scales], GROUP, w.shape[-1])
    codes = np.signbit(w) * np.uint8(8)
    for code in range(1, 8):
        midpoint = (_MAGNITUDES[code - 1] + _MAGNITUDES[code]) / 2
        codes += sizes > midpoint if code % 2 else sizes >= midpoint
    return pack_nibbles(codes), scales


def dequantize(values: ndarray, scales: ndarray, inputs: int, gated: bool) -> ndarray:
    return _NUMBERS[unpack_nibbles(values, inputs)] * repeat_scales(_FACTORS[scales], GROUP, inputs)
