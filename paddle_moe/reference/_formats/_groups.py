"""What the formats share: groups of weights with one scale, and two 4-bit codes in a byte."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

LEAST_SCALE = np.finfo(np.float32).tiny


def reduce_groups(function: np.ufunc, x: ndarray, size: int, axis: int = -1) -> ndarray:
    """Reduces each group of `size` along an axis. The last group may be shorter."""
    return function.reduceat(x, np.arange(0, x.shape[axis], size), axis)


def repeat_scales(scales: ndarray, size: int, length: int, axis: int = -1) -> ndarray:
    """Gives each of `length` elements the scale of its group."""
    return scales.take(np.arange(length) // size, axis)


def pack_nibbles(codes: ndarray) -> ndarray:
    """Takes uint8 codes below 16. The code with the even index goes in the low four bits."""
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_nibbles(values: ndarray, length: int) -> ndarray:
    codes = np.stack([values & 15, values >> 4 & 15], -1)
    return codes.reshape(*values.shape[:-1], -1)[..., :length]
