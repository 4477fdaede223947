"""Checks a layer's stored tensors and copies them, a piece at a time, into its arrays."""

from __future__ import annotations

import numpy as np

from .._dtypes import FLOATS
from ._pieces import SELECTION_BIAS, SHARED_GATE, Piece
from ._tensors import StoredTensor, Tensors

_BAND = 64
_DTYPES = FLOATS | {"uint8": np.uint8}


def assemble(
    tensors: Tensors,
    block: str,
    pieces: list[Piece],
    dtype: str | None,
    router_dtype: str | None,
    fallback: str,
    left_to_others: tuple[str, ...],
) -> tuple[dict[str, np.ndarray], str]:
    """Returns the arrays and the layer's dtype. `block` is the prefix of the pieces' source names.

    `dtype` None means as stored, or `fallback` if all of the experts are quantised. Names that
    start with one of `left_to_others` are for other ranks to read.
    """
    sources = [(piece, _checked_source(tensors, block, piece)) for piece in pieces]
    dtypes, dtype = _target_dtypes(sources, dtype, router_dtype, fallback)
    _refuse_left_overs(tensors, block, {source.name for _, source in sources}, left_to_others)
    shapes = {piece.target: piece.target_shape for piece in pieces}
    arrays = {name: np.empty(shape, _DTYPES[dtypes[name]]) for name, shape in shapes.items()}
    for piece, source in sources:
        values = _cast(source.read(piece.row), dtypes[piece.target], source.name)
        if piece.run is None:
            _copy(piece.arrange(values), arrays[piece.target][piece.where])
        else:
            arrays[piece.target].reshape(-1, *values.shape)[piece.run] = values
    return arrays, dtype


def _checked_source(tensors: Tensors, block: str, piece: Piece) -> StoredTensor:
    source = tensors[block + piece.source]
    is_row = piece.target == SELECTION_BIAS and source.shape == (1, *piece.source_shape)
    if source.shape != piece.source_shape and not is_row:
        raise ValueError(
            f"{source.name} must have shape {list(piece.source_shape)} by config.json, "
            f"got {list(source.shape)}"
        )
    return source


def _refuse_left_overs(
    tensors: Tensors, block: str, used: set[str], left_to_others: tuple[str, ...]
) -> None:
    """Skipping a bias or an expert would silently give another model."""
    # A shared expert of width 0 is still saved, as empty matrices and their gate.
    harmless = used | {block + SHARED_GATE}
    for name in tensors.names:
        ours = name.startswith(block) and not name.startswith(left_to_others)
        if ours and name not in harmless and 0 not in tensors[name].shape:
            raise ValueError(f"the checkpoint has a tensor {name} that config.json has no use for")


def _target_dtypes(
    sources: list[tuple[Piece, StoredTensor]],
    asked: str | None,
    router: str | None,
    fallback: str,
) -> tuple[dict[str, str], str]:
    in_experts: dict[str, str] = {}  # a tensor's name for each dtype
    in_router = set()
    for piece, source in sources:
        if piece.dtype == "uint8":
            continue
        stored = source.dtype  # refuses all but floats
        if piece.dtype is None and piece.target.startswith("router."):
            in_router.add(stored)
        elif piece.dtype is None:
            in_experts.setdefault(stored, source.name)
    if asked is None and len(in_experts) > 1:
        found = " and ".join(f"{name} is {dtype}" for dtype, name in in_experts.items())
        raise ValueError(f"the experts need one dtype, but {found}: pass dtype")
    experts = asked or next(iter(in_experts), fallback)
    if router not in (None, "float32", experts):
        raise ValueError(f"router_dtype must be float32 or {experts}, got {router}")
    if router is None and asked is None:
        router = experts if in_router == {experts} else "float32"  # which holds any router exactly
    elif router is None:
        # A router that was saved wider than the experts needs that width: rounding it sends some
        # tokens to other experts.
        quantized = any(piece.dtype == "uint8" for piece, _ in sources)
        narrower = quantized or in_experts.keys() != {"float32"}
        router = "float32" if "float32" in in_router and narrower else experts
    return {
        piece.target: piece.dtype or (router if piece.target.startswith("router.") else experts)
        for piece, _ in sources
    }, experts


def _cast(values: np.ndarray, dtype: str, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        cast = values.astype(_DTYPES[dtype], copy=False)
    if dtype == "float16" and cast is not values and np.isfinite(values[np.isinf(cast)]).any():
        raise ValueError(f"{name} has values too large for float16: use bfloat16 or float32")
    return cast


def _copy(values: np.ndarray, target: np.ndarray) -> None:
    if values.flags.c_contiguous:
        target[...] = values
        return
    # NumPy does not tile a transposition; narrow bands keep it in the cache.
    for start in range(0, values.shape[-1], _BAND):
        target[..., start : start + _BAND] = values[..., start : start + _BAND]
