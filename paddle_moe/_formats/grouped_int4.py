"""Two's complement values from −8 to 7, with a scale for each output and group of inputs.

The scales have the weight's dtype. A weight is (value − zero point) · scale. In the stored form,
the even input is in a byte's low four bits, and a row ends with an int8 for each zero point.
"""

from __future__ import annotations

from functools import partial

from .format import TILE_INPUTS, TILE_OUTPUTS, Format, Shapes, Sizes, ceil_div, tile_grid


def _stored_shapes(group: int, zero_point: bool, sizes: Sizes) -> Shapes:
    inputs, outputs, _ = sizes
    groups = ceil_div(inputs, group)
    return Shapes((outputs, ceil_div(inputs, 2) + zero_point * groups), (outputs, groups))


def _kernel_shapes(group: int, zero_point: bool, sizes: Sizes) -> Shapes:
    grid, weights = tile_grid(sizes), TILE_OUTPUTS * TILE_INPUTS
    nibbles = weights + zero_point * weights // group
    return Shapes((*grid, nibbles // 2), (*grid, weights // group))


def _format(code: int, group: int, zero_point: bool) -> Format:
    name = f"int4_g{group}{'_zp' if zero_point else ''}"
    stored, kernel = (partial(each, group, zero_point) for each in (_stored_shapes, _kernel_shapes))
    return Format(
        name, code, stored, kernel, scales_dtype=None, block=group, has_zero_points=zero_point
    )


# By the size of a group, and whether it has a zero point. "int4" itself is (128, False).
VARIANTS = {
    variant: _format(code, *variant)
    for code, variant in enumerate(
        [(32, False), (64, False), (32, True), (64, True), (128, True)], 6
    )
}
