"""From a checkpoint's name to one layer's constructor arguments and arrays."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from .._dtypes import FLOATS
from .._formats import FORMATS
from ..distributed._slices import Slice
from ..ops._arguments import any_int
from ._block import Block, Checkpoint
from ._files import open_files
from ._tensors import cast, naming

_BAND = 64


def read_layer(
    folder_or_hub_name: str | os.PathLike[str],
    layer_index: int,
    dtype: str | None = None,
    *,
    router_dtype: str | None = None,
    revision: str | None = None,
    held: Callable[[int], range] = range,
    share: Slice | None = None,
    model_type: str | None = None,
    **layer_options: Any,
) -> tuple[dict[str, Any], dict[str, ndarray]]:
    """Returns `MoELayer`'s arguments, and its arrays by state-dict name.

    `held` maps the number of experts to those that are read. No other expert's file is opened.
    With `share`, only this rank's slice of their width is read.
    """
    layer_index = any_int("layer_index", layer_index)
    checkpoint = Checkpoint(open_files(folder_or_hub_name, revision), model_type)
    block = checkpoint.block(layer_index, layer_options, held, share)
    dtype, router_dtype = _dtypes(checkpoint, block, dtype, router_dtype)
    arrays = {
        f"{sublayer}.quant_format": np.array([FORMATS[format].code], np.int32)
        for sublayer, format in block.formats.items()
    }
    for piece in block.pieces:
        with naming(piece.source):
            source = checkpoint.tensors[piece.source]
            if share and piece.cut:
                values = piece.coding.read(share.of(source.mapped(piece.row), piece.cut))
            else:
                values = piece.coding.read(source.read(piece.row))
            if piece.target is None:
                continue
            if piece.target not in arrays:
                follows = router_dtype if piece.target.startswith("router.") else dtype
                arrays[piece.target] = np.empty(piece.target_shape, piece.dtype or follows)
            target = arrays[piece.target][piece.index][piece.where]
            _copy(cast(values, target.dtype), target)
    return block.arguments | {"dtype": dtype, "router_dtype": router_dtype}, arrays


def _dtypes(
    checkpoint: Checkpoint, block: Block, asked: str | None, router: str | None
) -> tuple[str, str]:
    """Those of the experts and of the router."""
    in_experts: dict[str, str] = {}  # a tensor's name for each dtype
    in_router, in_scales = set(), set()
    for piece in block.pieces:
        if piece.target is None or piece.dtype is not None:
            continue
        stored = checkpoint.tensors[piece.source].dtype.name
        if piece.target.startswith("router."):
            in_router.add(stored)
        elif piece.target.endswith(".scales"):
            in_scales.add(stored)
        else:
            in_experts.setdefault(stored, piece.source)
    if asked is None and len(in_experts) > 1:
        found = " and ".join(f"{name} is {dtype}" for dtype, name in in_experts.items())
        raise ValueError(f"the experts need one dtype, but {found}: pass dtype")
    declared = str(checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype"))
    fallback = declared if declared in FLOATS else "bfloat16"
    experts = asked or next(iter(in_experts), in_scales.pop() if len(in_scales) == 1 else fallback)
    if router not in (None, "float32", experts):
        raise ValueError(f"router_dtype must be float32 or {experts}, got {router}")
    if router is None and asked is None:
        router = experts if in_router == {experts} else "float32"  # which holds any router exactly
    elif router is None:
        # A router that was saved wider than the experts needs that width: rounding it sends some
        # tokens to other experts.
        narrower = bool(block.formats) or in_experts.keys() != {"float32"}
        router = "float32" if "float32" in in_router and narrower else experts
    return experts, router


def _copy(values: ndarray, target: ndarray) -> None:
    if values.flags.c_contiguous:
        target[...] = values
        return
    # NumPy does not tile a transposition; narrow bands keep it in the cache.
    for start in range(0, values.shape[-1], _BAND):
        target[..., start : start + _BAND] = values[..., start : start + _BAND]
