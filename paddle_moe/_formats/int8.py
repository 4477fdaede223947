"""Two's complement values from −127 to 127, with a scale for each output."""

from __future__ import annotations

from .format import TILE_INPUTS, TILE_OUTPUTS, Format, Shapes, Sizes, tile_grid


def _stored_shapes(sizes: Sizes) -> Shapes:
    return Shapes((sizes.outputs, sizes.inputs), (sizes.outputs, 1))


def _kernel_shapes(sizes: Sizes) -> Shapes:
    grid = tile_grid(sizes)
    return Shapes((*grid, TILE_OUTPUTS * TILE_INPUTS), (grid[0], 1, TILE_OUTPUTS))


FORMAT = Format(
    "int8", 2, _stored_shapes, _kernel_shapes, scales_dtype="float32", has_scale_per_output=True
)
