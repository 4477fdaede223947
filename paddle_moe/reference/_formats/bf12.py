"""bf12: a sign, 4 bits of exponent and 7 of mantissa, with a power of two for each output."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from ._groups import LEAST_SCALE

# What each code stands for. Its highest bit is its sign, and the exponent 0 is subnormal.
_EXPONENTS, _MANTISSAS = np.divmod(np.arange(2048), 128)
_MAGNITUDES = np.where(_EXPONENTS, (128 + _MANTISSAS) * 2.0 ** (_EXPONENTS - 1), _MANTISSAS) / 2**21
_NUMBERS = np.concatenate([_MAGNITUDES, -_MAGNITUDES])


def _pack(codes: ndarray) -> ndarray:
    """Two codes make three bytes, lowest bits first. A last odd one makes two."""
    inputs = codes.shape[-1]
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, inputs % 2)])
    even, odd = codes[..., 0::2], codes[..., 1::2]
    values = np.stack([even, even >> 8 | odd << 4, odd >> 4], -1).astype(np.uint8)
    return values.reshape(*codes.shape[:-1], -1)[..., : (3 * inputs + 1) // 2]


def _unpack(values: ndarray, inputs: int) -> ndarray:
    first, shift = np.divmod(12 * np.arange(inputs), 8)
    words = values.take(first, -1) | values.take(first + 1, -1).astype(np.uint16) << 8
    return words >> shift.astype(np.uint16) & 0xFFF


def quantize(w: ndarray, gated: bool) -> tuple[ndarray, ndarray]:
    """Only the subnormal codes round. Ties go to the even code."""
    if (w.view(np.uint32) & 0xFFFF).any():
        raise ValueError("bf12 is for bfloat16 weights, but w has more mantissa bits")
    greatest = np.maximum(np.abs(w).max(axis=-1, keepdims=True), LEAST_SCALE)
    scales = np.ldexp(np.float32(0.5), np.frexp(greatest)[1])
    sizes = np.abs(w) / scales
    # The subnormal codes have the same step as those of the exponent 1.
    exponents = np.frexp(np.maximum(sizes, np.float32(2**-14)))[1] + 14
    steps = np.rint(np.ldexp(sizes, 22 - exponents)).astype(np.uint16)
    codes = 128 * (exponents - 1).astype(np.uint16) + steps
    return _pack(codes | np.signbit(w) * np.uint16(2048)), scales


def dequantize(values: ndarray, scales: ndarray, inputs: int, gated: bool) -> ndarray:
    return _NUMBERS[_unpack(values, inputs)] * scales
