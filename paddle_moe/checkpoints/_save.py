"""Writes layers into a copy of their checkpoint."""

from __future__ import annotations

import fnmatch
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from paddle import Tensor
from paddle.nn import Layer

from .._dtypes import to_numpy
from .._formats import FORMATS
from .._paddle.tensors import host_copy_of_entry, is_filled
from ..ops._options import option_numbers
from ._block import Block, Checkpoint
from ._files import Folder, open_files
from ._tensors import Tensors, naming
from ._unread_keys import LAYER_DEFAULTS

# Beside the shards that are rewritten, these would still hold the old weights.
_SUFFIXES = "safetensors", "pt", "pth", "gguf", "h5", "msgpack", "onnx", "pdparams"
_OTHER_WEIGHTS = ["*model*.bin*", *(f"*.{suffix}" for suffix in _SUFFIXES)]
_OPTIONS = "top_k", "activation", *LAYER_DEFAULTS
_SIZES = "hidden_size", "intermediate_size", "num_experts", "shared_intermediate_size"
_PARTS = "bias", "router_bias", "selection_bias", "shared_gate", "hash_vocab_size"
_NOT_ARRAYS = "quant_version", "quant_format"


def save_layers(
    layers: Mapping[int, Layer],
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    revision: str | None = None,
    model_type: str | None = None,
    **layer_options: Any,
) -> Path:
    """Writes a copy of a checkpoint in which some MoE blocks are replaced, and returns its folder.

    The copy has the source's names, layout, dtypes and shards. It appears only once it is whole.

    Args:
        layers: a `MoELayer` for each layer index. Each must have the source's sizes, options and
            quantised format.
        source: a folder, or a Hub repository, which is then downloaded whole.
        destination: a folder that does not exist yet, or is empty.
        revision, model_type, layer_options: as the layers were loaded with, by `from_pretrained`.
    """
    if not isinstance(layers, Mapping):
        raise TypeError(
            f"layers must be a dict from layer index to MoELayer, got {type(layers).__name__}"
        )
    if unknown := layer_options.keys() - {*_OPTIONS, *_SIZES, *_PARTS}:
        raise TypeError(
            f"save_layers takes only options that describe the block, got {min(unknown)}"
        )
    folder = Path(destination).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists, and save_layers never overwrites")
    files = open_files(source, revision)
    checkpoint = Checkpoint(files, model_type)
    blocks = {index: checkpoint.block(index, layer_options) for index in layers}
    for index, block in blocks.items():
        _check_layer(f"layer {index}", layers[index], block)

    shards = checkpoint.tensors.shards()
    original = files.whole(leave_out=_OTHER_WEIGHTS, keep=shards)
    names = sorted({*_files_to_copy(original), *map(Path, shards)} - {Path("config.json")})
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=f".{folder.name}.partial-", dir=folder.parent
    ) as scratch:
        copy = Path(scratch, folder.name)  # This gets the usual permissions, which `scratch` lacks.
        for name in names:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original / name, copy / name)
        tensors = Tensors(Folder(copy))
        for index, block in blocks.items():
            _write_block(layers[index].state_dict(), block, tensors)
        for name in names:
            _flush(copy / name)
        # Nothing loads a folder without its config, so that comes last.
        _flush(shutil.copyfile(original / "config.json", copy / "config.json"))
        copy.rename(folder)  # This fails if the folder has gained a file meanwhile.
    return folder


def _check_layer(label: str, layer: Any, block: Block) -> None:
    if not isinstance(layer, Layer) or not all(
        hasattr(layer, name) for name in ("router", "experts")
    ):
        raise TypeError(f"{label} must be a MoELayer, got {type(layer).__name__}")
    experts = layer.experts
    if len(getattr(experts, "local_experts", range(experts.num_experts))) < experts.num_experts:
        raise ValueError(
            f"{label} holds only this rank's experts: load all ranks' state into one layer first"
        )
    if getattr(getattr(experts, "tensor_group", None), "nranks", 1) > 1:
        raise ValueError(
            f"{label} holds only this rank's slice: load all ranks' state into one layer first"
        )
    if getattr(experts, "_lora_scale", None) is not None:
        raise ValueError(
            f"{label} has adapters, for which the checkpoint has no place: call merge_lora() "
            "first, or save its lora_state_dict()"
        )
    wanted = LAYER_DEFAULTS | block.arguments
    for name in _OPTIONS:
        groups = (
            {"num_groups": wanted["num_groups"] + layer.num_groups} if name == "top_groups" else {}
        )
        ours, theirs = getattr(layer, name), wanted[name]
        if option_numbers({name: ours} | groups) != option_numbers({name: theirs} | groups):
            raise ValueError(
                f"{label} has {name}={ours!r}, but config.json, which is copied as it is, gives "
                f"{theirs!r}: pass {name} to save_layers too if you mean that"
            )
    for sublayer in ("experts", "shared_expert"):
        ours = getattr(getattr(getattr(layer, sublayer), "w_in", None), "format", None)
        ours = ours if ours in FORMATS else None
        if ours != (theirs := block.formats.get(sublayer)):
            remedy = (
                f"save the result of quantize({theirs!r})"
                if ours is None
                else "save it as it was loaded"
            )
            raise ValueError(
                f"{label}'s {sublayer} is {ours or 'unquantised'}, but the checkpoint's is "
                f"{theirs or 'unquantised'}: {remedy}"
            )
    state = {k: v for k, v in layer.state_dict().items() if not k.endswith(_NOT_ARRAYS)}
    shapes = {piece.target: list(piece.target_shape) for piece in block.pieces if piece.target}
    for name in sorted(state.keys() | shapes.keys()):
        if name not in shapes:
            raise ValueError(f"{label} has {name}, for which the checkpoint has no place")
        if name not in state or not is_filled(state[name]):
            raise ValueError(f"{label} has no values for {name}, which the checkpoint needs")
        if list(state[name].shape) != shapes[name]:
            raise ValueError(
                f"{label}'s {name} must have shape {shapes[name]} by config.json, got "
                f"{list(state[name].shape)}"
            )


def _write_block(state: Mapping[str, Tensor], block: Block, tensors: Tensors) -> None:
    """Only one expert's matrix is on the host at a time, unless the state dict is there already."""
    for piece in block.pieces:
        if piece.target is not None:
            tensor = state[piece.target]
            values = (
                to_numpy(host_copy_of_entry(tensor, *piece.index))[0]
                if piece.index
                else to_numpy(tensor)
            )
            with naming(piece.source):
                tensors[piece.source].write(piece.coding.write(values[piece.where]), piece.row)


def _files_to_copy(folder: Path) -> Iterator[Path]:
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        is_hidden = any(part in (".git", ".cache") or ".partial-" in part for part in name.parts)
        if (
            path.is_file()
            and not is_hidden
            and not any(fnmatch.fnmatch(path.name, each) for each in _OTHER_WEIGHTS)
        ):
            yield name


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
