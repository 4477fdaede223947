"""FP8 checkpoints. Their matrices and scales, laid end to end, are our stored form."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy import ndarray

from ..._formats.format import ceil_div
from .._layouts import Order
from .._pieces import TRANSPOSED, Coding, Matrix, Piece
from .._tensors import E8M0, FLOAT_CODES, FP8, Tensors
from .method import Settings
from .mxfp4 import check_groups

_BLOCK = 128
_HARMLESS = "modules_to_not_convert", "modules_to_convert", "ignored_layers", "ignore", "dequantize"


def _from_exponents(exponents: ndarray) -> ndarray:
    if (exponents == 255).any():
        raise ValueError("has a scale that is NaN")
    return np.ldexp(np.float32(1), exponents.astype(np.int32) - 127)


def _to_exponents(scales: ndarray) -> ndarray:
    fractions, exponents = np.frexp(scales)
    if (fractions != 0.5).any():
        raise ValueError("can hold only scales that are powers of two")
    return (exponents + 126).astype(np.uint8)


def fp8_pieces(tensors: Tensors, matrix: Matrix, format: str, scales: str) -> Iterator[Piece]:
    """`scales` is the name of the matrix's scales."""
    if matrix.order is Order.INTERLEAVED:
        raise ValueError(f"{matrix.name} interleaves gate and up, which cannot be read in FP8")
    grid = matrix.outputs, 1
    if format != "fp8_per_output":
        grid = ceil_div(matrix.outputs, _BLOCK), ceil_div(matrix.inputs, _BLOCK)
        if matrix.gated and matrix.half is None and matrix.outputs // 2 % _BLOCK:
            raise ValueError(
                f"{matrix.name} stacks gate and up of width {matrix.outputs // 2}, so a block of "
                f"scales spans both: in FP8 the width must be a multiple of {_BLOCK}, or each "
                "matrix must be stored by itself"
            )
    coding = Coding() if matrix.order is Order.OUT_IN else TRANSPOSED
    shape = matrix.as_stored(matrix.outputs, matrix.inputs)
    yield matrix.quantized(
        format, "values", matrix.name, shape, coding, dtype="uint8", stored_as=(FP8,)
    )
    if tensors[scales].code == E8M0:
        coding = coding.then(Coding(_from_exponents, _to_exponents))
    stored_as = *FLOAT_CODES, E8M0
    yield matrix.quantized(
        format,
        "scales",
        scales,
        matrix.as_stored(*grid),
        coding,
        dtype="float32",
        stored_as=stored_as,
    )


class BlockFp8:
    """DeepSeek's. In DeepSeek-V4 the routed experts may be in MXFP4 instead."""

    name, suffixes = "block FP8", ("_scale_inv",)

    def __init__(self, settings: Settings) -> None:
        settings.one_of("weight_block_size", [_BLOCK, _BLOCK])
        settings.one_of("fmt", "e4m3", "float8_e4m3fn", default="e4m3")
        settings.one_of("activation_scheme", "dynamic", default="dynamic")
        is_ue8m0 = settings.one_of("scale_fmt", "float", "ue8m0", default="float") == "ue8m0"
        self._format = "fp8_ue8m0" if is_ue8m0 else "fp8"
        self._has_fp4 = settings.one_of("expert_dtype", "fp8", "fp4", default="fp8") == "fp4"
        settings.refuse_the_rest(_HARMLESS)

    def format_of(self, tensors: Tensors, matrix: Matrix) -> str | None:
        code = tensors[matrix.name].code
        if self._has_fp4 and code in ("I8", "U8") and matrix.order is Order.OUT_IN:
            return "mxfp4"
        return self._format if code == FP8 else None

    def pieces(self, tensors: Tensors, matrix: Matrix, format: str) -> Iterator[Piece]:
        # Despite the usual name, the scales multiply.
        short = f"{matrix.module}.scale"
        scales = short if short in tensors else f"{matrix.name}_scale_inv"
        if format != "mxfp4":
            yield from fp8_pieces(tensors, matrix, format, scales)
            return
        groups = matrix.outputs, check_groups(matrix)
        codes = matrix.outputs, matrix.inputs // 2
        yield matrix.quantized(
            format, "values", matrix.name, codes, Coding(), dtype="uint8", stored_as=("I8", "U8")
        )
        yield matrix.quantized(
            format, "scales", scales, groups, Coding(), dtype="uint8", stored_as=(E8M0, "U8")
        )
