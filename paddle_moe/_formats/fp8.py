"""E4M3 values, with a scale for each 128 × 128 block, or for each output.

A gate half and an up half share no block.
"""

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


def _stored_per_output(sizes: Sizes) -> Shapes:
    return Shapes(_stored_shapes(sizes).values, (sizes.outputs, 1))


def _kernel_per_output(sizes: Sizes) -> Shapes:
    values = _kernel_shapes(sizes).values
    return Shapes(values, (*values[:2], 1))


FORMAT = Format(
    "fp8", 1, _stored_shapes, _kernel_shapes, "float32", input_scales="float32", block=_BLOCK
)
PER_OUTPUT = FORMAT._replace(
    name="fp8_per_output",
    code=11,
    stored_shapes=_stored_per_output,
    kernel_shapes=_kernel_per_output,
    block=1,
    has_scale_per_output=True,
)
UE8M0 = FORMAT._replace(name="fp8_ue8m0", code=12, input_scales="ue8m0")
