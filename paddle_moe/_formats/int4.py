"""Two's complement values from −8 to 7, with a scale for each output and 128 inputs.

The weight furthest from zero becomes −8, so a scale may be negative. In the stored form, the even
input is in a byte's low four bits.
"""

from __future__ import annotations

from .format import TILE_INPUTS, TILE_OUTPUTS, Format, Shapes, Sizes, ceil_div, tile_grid

_GROUP = 128


def _stored_shapes(sizes: Sizes) -> Shapes:
    inputs, outputs, _ = sizes
    return Shapes((outputs, ceil_div(inputs, 2)), (outputs, ceil_div(inputs, _GROUP)))


def _kernel_shapes(sizes: Sizes) -> Shapes:
    grid, weights = tile_grid(sizes), TILE_OUTPUTS * TILE_INPUTS
    return Shapes((*grid, weights // 2), (*grid, weights // _GROUP))


FORMAT = Format("int4", 3, _stored_shapes, _kernel_shapes, scales_dtype="float32", block=_GROUP)
