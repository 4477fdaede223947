"""From a checkpoint's name to one layer's constructor arguments and arrays."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from numpy import ndarray

from .._dtypes import FLOATS
from ..ops._arguments import any_int, int_in_range
from ._assemble import assemble
from ._config import Config
from ._families import Family, find_family
from ._files import open_files
from ._pieces import list_pieces
from ._quantized import declared_quantization, refuse_undeclared_tensors
from ._tensors import Tensors

_MAX_LAYERS = 10_000  # far more than any model has, and few enough to list


def read_layer(
    folder_or_hub_name: str | os.PathLike[str],
    layer_index: int,
    dtype: str | None = None,
    *,
    router_dtype: str | None = None,
    revision: str | None = None,
    held: Callable[[int], range] = range,
) -> tuple[dict[str, Any], dict[str, ndarray]]:
    """Returns `MoELayer`'s arguments, and its arrays by state-dict name.

    `held` maps the number of experts to those that are read. No other expert's file is opened.
    """
    layer_index = any_int("layer_index", layer_index)
    files = open_files(folder_or_hub_name, revision)
    config = Config(files.fetch("config.json"))
    family = find_family(config)
    config.defaults = family.defaults
    quantization = declared_quantization(config)
    _check_layer_index(layer_index, family, config)
    arguments = family.arguments(config)

    tensors = Tensors(files)
    # A model saved without its head has no "model." in its names.
    headless = any(name.startswith("layers.") for name in tensors.names)
    prefix = f"{'' if headless else 'model.'}layers.{layer_index}."
    stored = {name.removeprefix(prefix) for name in tensors.names if name.startswith(prefix)}
    layout = family.layout_of(stored)
    block = prefix + layout.block
    in_block = [name for name in tensors.names if name.startswith(block)]
    refuse_undeclared_tensors(in_block, quantization)

    count = arguments["num_experts"]
    experts = held(count)
    pieces = list_pieces(layout, arguments, experts)
    if quantization:
        pieces = quantization.replace_matrices(tensors, block, layout, pieces)
    others = tuple(f"{block}experts.{e}." for e in range(count) if e not in experts)
    arrays, arguments["dtype"] = assemble(
        tensors, block, pieces, dtype, router_dtype, _declared_dtype(config), others
    )
    arguments["router_dtype"] = arrays["router.weight"].dtype.name
    return arguments, arrays


def _declared_dtype(config: Config) -> str:
    declared = str(config.get("dtype") or config.get("torch_dtype"))  # transformers 5, or 4
    return declared if declared in FLOATS else "bfloat16"


def _check_layer_index(index: int, family: Family, config: Config) -> None:
    count = config.integer("num_hidden_layers", most=_MAX_LAYERS)
    int_in_range("layer_index", index, 0, count - 1)
    sparse = family.moe_layers(config, range(count))
    if index not in sparse:
        raise ValueError(f"layer {index} is dense; the MoE layers are: {_as_runs(sparse)}")


def _as_runs(indices: list[int]) -> str:
    """[1, 3, 4, 5] is "1, 3 to 5"."""
    present = set(indices)
    firsts = [i for i in indices if i - 1 not in present]
    lasts = [i for i in indices if i + 1 not in present]
    runs = [str(a) if a == b else f"{a} to {b}" for a, b in zip(firsts, lasts, strict=True)]
    return ", ".join(runs) or "none"
