"""What the int4 checkpoints share. Their int32 words hold eight unsigned values, lowest first.

Our codes and zero points are two's complement, and so 8 less than theirs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ..._formats import FORMATS
from .._pieces import Coding, Matrix, Piece

GROUP_SIZES = 32, 64, 128
WORDS = ("I32",)


def _unpack(words: ndarray) -> ndarray:
    octets = np.ascontiguousarray(words).view(np.uint8)
    return np.stack([octets & 15, octets >> 4], -1).reshape(len(words), -1)


def _pack(values: ndarray) -> ndarray:
    return np.ascontiguousarray(values[:, 0::2] | values[:, 1::2] << 4).view(np.int32)


# Along the last axis, from words to a byte for each value.
UNPACKED = Coding(_unpack, _pack)
# From words along the inputs to our values.
AS_CODES = Coding(
    lambda words: np.ascontiguousarray(words).view(np.uint8) ^ 0x88,
    lambda codes: np.ascontiguousarray(codes ^ 0x88).view(np.int32),
)
AS_ZERO_POINTS = Coding(lambda unsigned: unsigned - np.uint8(8), lambda ours: ours + np.uint8(8))


class Stored(NamedTuple):
    """A tensor, and its coding into [outputs, any]."""

    name: str
    shape: tuple[int, ...]
    coding: Coding


def count_groups(matrix: Matrix, size: int) -> int:
    if matrix.stack or matrix.inputs % size or matrix.outputs % 8:
        raise ValueError(
            f"{matrix.module} has {matrix.inputs} inputs and {matrix.outputs} outputs by "
            f"config.json, but in int4 it must be one expert's, with whole groups of {size} "
            "inputs and a multiple of 8 outputs"
        )
    return matrix.inputs // size


def int4_pieces(
    matrix: Matrix, format: str, codes: Stored, scales: Stored, zero_points: Stored | None
) -> Iterator[Piece]:
    end = matrix.inputs // 2
    yield matrix.quantized(format, "values", *codes, slice(end), dtype="uint8", stored_as=WORDS)
    yield matrix.quantized(format, "scales", *scales, dtype=FORMATS[format].scales_dtype)
    if zero_points:
        yield matrix.quantized(
            format, "values", *zero_points, slice(end, None), dtype="uint8", stored_as=WORDS
        )


def expected(
    name: str,
    shape: tuple[int, ...],
    holds: Callable[[ndarray], ndarray],
    otherwise: str,
    stored_as: tuple[str, ...],
) -> Piece:
    """A tensor that must say only what we assume anyway."""

    def check(values: ndarray) -> ndarray:
        if not holds(values).all():
            raise ValueError(otherwise)
        return values

    return Piece(name, shape, None, coding=Coding(check), stored_as=stored_as)


def in_order(name: str, matrix: Matrix, size: int) -> Piece:
    groups = np.arange(matrix.inputs) // size
    otherwise = "reorders the inputs (desc_act, or actorder), which we do not read"
    return expected(name, groups.shape, lambda stored: stored == groups, otherwise, ("I32", "I64"))
