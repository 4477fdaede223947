"""What the rest of the package needs to know about a format."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from .._dtypes import DTypeLike, float_name

# In kernel order, a tiled format keeps the codes of this many outputs and inputs together.
TILE_OUTPUTS, TILE_INPUTS = 256, 128


class Sizes(NamedTuple):
    """Of one expert's matrix. A gated one has two halves of outputs, and any other has one."""

    inputs: int
    outputs: int
    halves: int


class Shapes(NamedTuple):
    values: tuple[int, ...]
    scales: tuple[int, ...]


class Format(NamedTuple):
    """Its shapes are those of one expert: a stack of experts has a first axis E as well.

    Attributes:
        code: the number that ops and state dicts hold. It never changes.
        stored_shapes: of the stored form, which state dicts hold.
        kernel_shapes: of the order in which kernels read the weight, which exported models hold.
        scales_dtype, values_dtype: the same in both forms. None means that the scales have the
            dtype of the weight, and that kernels read them in x's.
        is_finite: marks the scales that are numbers. A GPU reports a NaN weight in its scale.
        is_for_bfloat16: whether it quantises only bfloat16 weights, and takes no float16 x.
        input_scales: if its kernels quantise x too, the kind of x's scales.
        block: a stored matrix can be cut at the multiples of this, along either axis.
        has_scale_per_output: whether all inputs share a scale, which each cut then keeps.
        has_zero_points: whether a stored row of values ends with a byte for each of its scales.
    """

    name: str
    code: int
    stored_shapes: Callable[[Sizes], Shapes]
    kernel_shapes: Callable[[Sizes], Shapes]
    scales_dtype: str | None
    values_dtype: str = "uint8"
    is_finite: Callable[[np.ndarray], np.ndarray] = np.isfinite
    is_for_bfloat16: bool = False
    input_scales: Literal["float32", "ue8m0", None] = None
    block: int = 1
    has_scale_per_output: bool = False
    has_zero_points: bool = False

    def scales_dtype_for(self, weight_dtype: DTypeLike) -> str:
        return self.scales_dtype or float_name(weight_dtype)

    def check_weight_dtype(self, dtype: DTypeLike) -> None:
        if self.is_for_bfloat16 and (name := float_name(dtype, "w")) != "bfloat16":
            raise ValueError(
                f"{self.name} is for bfloat16 weights, got {name}, which has more mantissa bits "
                "than it keeps: cast the weights to bfloat16 first, or choose another format"
            )


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def tile_grid(sizes: Sizes) -> tuple[int, int]:
    """The number of tiles along the outputs, and along the inputs."""
    return ceil_div(sizes.outputs, TILE_OUTPUTS), ceil_div(sizes.inputs, TILE_INPUTS)
