"""gpt-oss's MXFP4 checkpoints. They hold our stored form, with gate and up rows interleaved."""

from __future__ import annotations

from collections.abc import Iterator

from ..._formats.mxfp4 import GROUP
from .._layouts import Order
from .._pieces import TRANSPOSED, Coding, Matrix, Piece
from .._tensors import Tensors
from .method import Settings


def check_groups(matrix: Matrix) -> int:
    """Returns their number in a row."""
    if matrix.inputs % GROUP:
        raise ValueError(
            f"{matrix.name} has {matrix.inputs} inputs by config.json, but in an MXFP4 "
            f"checkpoint they must be a multiple of {GROUP}"
        )
    return matrix.inputs // GROUP


class Mxfp4:
    name, suffixes = "MXFP4", ("_proj_blocks",)

    def __init__(self, settings: Settings) -> None:
        settings.refuse_the_rest(("modules_to_not_convert", "dequantize"))

    def format_of(self, tensors: Tensors, matrix: Matrix) -> str | None:
        if matrix.order is not Order.INTERLEAVED:
            raise ValueError(
                "the checkpoint is quantised with mxfp4 (see config.json), "
                "which can be read only for gpt_oss"
            )
        return None if matrix.name in tensors else "mxfp4"

    def pieces(self, tensors: Tensors, matrix: Matrix, format: str) -> Iterator[Piece]:
        outputs, groups = matrix.outputs, check_groups(matrix)
        rows = (
            Coding(lambda a: a.reshape(outputs, -1))
            .then(TRANSPOSED)
            .then(matrix.gate_first())
            .then(TRANSPOSED)
        )
        for suffix, part, shape in (
            ("blocks", "values", (outputs, groups, GROUP // 2)),
            ("scales", "scales", (outputs, groups)),
        ):
            yield matrix.quantized(
                format,
                part,
                f"{matrix.name}_{suffix}",
                shape,
                rows,
                dtype="uint8",
                stored_as=("U8",),
            )
