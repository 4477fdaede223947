"""A bfloat16's sign and mantissa with 4 bits of exponent, and a power of two for each output.

In the stored form, a row is a stream of 12-bit codes, lowest bits first.
"""

from __future__ import annotations

from .format import TILE_INPUTS, TILE_OUTPUTS, Format, Shapes, Sizes, ceil_div, tile_grid

_BITS = 12


def _stored_shapes(sizes: Sizes) -> Shapes:
    return Shapes((sizes.outputs, ceil_div(sizes.inputs * _BITS, 8)), (sizes.outputs, 1))


def _kernel_shapes(sizes: Sizes) -> Shapes:
    grid = tile_grid(sizes)
    return Shapes((*grid, TILE_OUTPUTS * TILE_INPUTS * _BITS // 8), (grid[0], 1, TILE_OUTPUTS))


FORMAT = Format(
    "bf12",
    5,
    _stored_shapes,
    _kernel_shapes,
    scales_dtype="float32",
    is_for_bfloat16=True,
    block=2,  # Two codes fill three bytes.
    has_scale_per_output=True,
)
