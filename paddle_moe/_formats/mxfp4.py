"""E2M1 values, with a power of two for each output and 32 inputs.

A scale's byte s stands for 2^(s − 127), and 255 for NaN. In the stored form, the even input is in
a byte's low four bits.
"""

from __future__ import annotations

from .format import TILE_INPUTS, TILE_OUTPUTS, Format, Shapes, Sizes, ceil_div, tile_grid

GROUP = 32
_NAN_SCALE = 255


def _stored_shapes(sizes: Sizes) -> Shapes:
    inputs, outputs, _ = sizes
    return Shapes((outputs, ceil_div(inputs, 2)), (outputs, ceil_div(inputs, GROUP)))


def _kernel_shapes(sizes: Sizes) -> Shapes:
    grid, weights = tile_grid(sizes), TILE_OUTPUTS * TILE_INPUTS
    return Shapes((*grid, weights // 2), (*grid, weights // GROUP))


FORMAT = Format(
    "mxfp4",
    4,
    _stored_shapes,
    _kernel_shapes,
    scales_dtype="uint8",
    is_finite=lambda scales: scales != _NAN_SCALE,
    block=GROUP,
)
