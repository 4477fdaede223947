"""Block-FP8 checkpoints. Their matrices and scales, laid end to end, are our stored form."""

from __future__ import annotations

from dataclasses import replace

from ..ops import QuantizedWeight
from ._pieces import Layout, Piece, Quantization, Storage
from ._tensors import FP8, Tensors

_BLOCK = 128
_SCALES = "_scale_inv"  # despite the name, they multiply


def _replace_matrices(
    tensors: Tensors, block: str, layout: Layout, pieces: list[Piece]
) -> list[Piece]:
    """Replaces the matrices' pieces in each sublayer that the checkpoint holds in FP8."""
    for sublayer in ("experts", "shared_expert"):
        targets = f"{sublayer}.w_in", f"{sublayer}.w_out"
        matrices = [piece for piece in pieces if piece.target in targets]
        if not _all_fp8(tensors, [block + piece.source for piece in matrices]):
            continue
        pieces = [piece for piece in pieces if piece.target not in targets]
        for target in targets:
            parts = [piece for piece in matrices if piece.target == target]
            if sublayer == "experts":
                _check_storage(layout.storage, block, parts[0])
            pieces += _values_and_scales(parts)
    return pieces


def _all_fp8(tensors: Tensors, names: list[str]) -> bool:
    """Or none. A mixture is refused."""
    fp8 = [name for name in names if tensors[name].dtype_code == FP8]
    others = [name for name in names if tensors[name].dtype_code != FP8]
    if fp8 and others:
        raise ValueError(
            f"{fp8[0]} is in FP8, but {others[0]} is {tensors[others[0]].dtype_code}: the routed "
            "experts must be quantised all or not at all, and so must the shared expert"
        )
    return bool(fp8)


def _check_storage(storage: Storage, block: str, piece: Piece) -> None:
    name, intermediate = block + piece.source, piece.target_shape[-1] // 2
    if storage is Storage.INTERLEAVED:
        raise ValueError(f"{name} interleaves gate and up, which cannot be read in FP8")
    if storage is Storage.STACKED and piece.target.endswith("w_in") and intermediate % _BLOCK:
        raise ValueError(
            f"{name} stacks gate and up of width {intermediate}, so a block of scales spans both: "
            f"in FP8 the width must be a multiple of {_BLOCK}, or each matrix must be stored by "
            "itself"
        )


def _values_and_scales(parts: list[Piece]) -> list[Piece]:
    """`parts` are one weight's, in order."""
    target, shape = parts[0].target, parts[0].target_shape
    stored = QuantizedWeight.stored_shapes("fp8", shape, gated=target.endswith("w_in"))
    *stack, rows, columns = parts[0].source_shape
    blocks = (*stack, -(-rows // _BLOCK), -(-columns // _BLOCK))
    pieces = []
    for place, part in enumerate(parts):
        values = Piece(
            part.source,
            part.source_shape,
            f"{target}.values",
            stored.values,
            row=part.row,
            run=place,
            dtype="uint8",
        )
        scales = replace(
            values,
            source=part.source + _SCALES,
            source_shape=blocks,
            target=f"{target}.scales",
            target_shape=stored.scales,
            dtype="float32",
        )
        pieces += [values, scales]
    return pieces


QUANTIZATION = Quantization(
    "block FP8",
    _SCALES,
    {
        "weight_block_size": (None, [_BLOCK, _BLOCK]),
        "fmt": ("e4m3", "e4m3"),
        "activation_scheme": ("dynamic", "dynamic"),
    },
    _replace_matrices,
)
