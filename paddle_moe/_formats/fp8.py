"""E4M3 values, with a scale for each 128 × 128 block. A gate half and an up half share no block."""

from __future__ import annotations

from .format import Format, Shapes, Sizes, ceil_div

_BLOCK = 128
_ROW_ALIGNMENT = 16  # TMA needs rows of a multiple of 16 bytes.


def _stored_shapes(sizes: Sizes) -> Shapes:
    inputs, outputs, halves = sizes
    blocks = halves * ceil_div(outputs // halves, _BLOCK), ceil_div(inputs, _BLOCK)
    return Shapes((outputs, inputs), blocks)


def _kernel_shapes(sizes: Sizes) -> Shapes:
    inputs, outputs, halves = sizes
    return Shapes(
        (halves, outputs // halves, ceil_div(inputs, _ROW_ALIGNMENT) * _ROW_ALIGNMENT),
        (halves, ceil_div(outputs // halves, _BLOCK), ceil_div(inputs, _BLOCK)),
    )


FORMAT = Format("fp8", 1, _stored_shapes, _kernel_shapes, scales_dtype="float32")
