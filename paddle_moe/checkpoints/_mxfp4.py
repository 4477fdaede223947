"""gpt-oss's MXFP4 checkpoints. They hold our stored form, with gate and up rows interleaved."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .._formats.mxfp4 import GROUP
from ._pieces import Layout, Piece, Quantization, Storage
from ._tensors import BYTES, Tensors

_VALUES, _SCALES = "_blocks", "_scales"
_MATRICES = ("experts.w_in", "experts.w_out")


def _replace_matrices(
    tensors: Tensors, block: str, layout: Layout, pieces: list[Piece]
) -> list[Piece]:
    if layout.storage is not Storage.INTERLEAVED:
        raise ValueError(
            "the checkpoint is quantised with mxfp4 (see config.json), "
            "which can be read only for gpt_oss"
        )
    if not any(block + name + _VALUES in tensors.names for name in layout.matrices):
        return pieces  # The config's modules_to_not_convert may leave a layer unquantised.
    replaced: list[Piece] = []
    for piece in pieces:
        replaced += _values_and_scales(piece, block) if piece.target in _MATRICES else [piece]
    for name in (block + piece.source for piece in replaced if piece.dtype == "uint8"):
        if (code := tensors[name].dtype_code) != BYTES:
            raise ValueError(f"{name} must be stored as {BYTES}, got {code}")
    return replaced


def _values_and_scales(matrix: Piece, block: str) -> Iterator[Piece]:
    """The unquantised `matrix` is [E, in, out]. Values and scales have a row for each output."""
    experts, inputs, outputs = matrix.source_shape
    if inputs % GROUP:
        raise ValueError(
            f"{block}{matrix.source} has {inputs} inputs by config.json, but in an MXFP4 "
            f"checkpoint they must be a multiple of {GROUP}"
        )

    def arrange(rows: np.ndarray) -> np.ndarray:
        rows = rows.reshape(outputs, -1)
        return np.concatenate([rows[0::2], rows[1::2]]) if matrix.target.endswith("w_in") else rows

    groups = inputs // GROUP
    for suffix, part, stored, width in (
        (_VALUES, "values", (groups, GROUP // 2), inputs // 2),
        (_SCALES, "scales", (groups,), groups),
    ):
        yield replace(
            matrix,
            source=matrix.source + suffix,
            source_shape=(experts, outputs, *stored),
            target=f"{matrix.target}.{part}",
            target_shape=(matrix.target_shape[0], outputs, width),
            arrange=arrange,
            dtype="uint8",
        )


QUANTIZATION = Quantization("MXFP4", f"_proj{_VALUES}", {}, _replace_matrices)
