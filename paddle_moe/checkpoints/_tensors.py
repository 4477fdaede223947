"""Tensors by name, from one safetensors file or from shards."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from .._dtypes import FLOATS
from ._files import Folder, Repository, read_json_object

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_FLOAT_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
FP8, BYTES = "F8_E4M3", "U8"


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype_code: str

    @property
    def dtype(self) -> str:
        if self.dtype_code not in _FLOAT_NAMES:
            raise ValueError(
                f"{self.name} is stored as {self.dtype_code}; only float32, float16 and bfloat16 "
                "can be read, and quantised experts' matrices if config.json declares them"
            )
        return _FLOAT_NAMES[self.dtype_code]

    def read(self, row: int | None = None) -> np.ndarray:
        """The whole tensor, or one index of its first axis. FP8 comes as uint8."""
        dtype = np.dtype(np.uint8 if self.dtype_code in (FP8, BYTES) else FLOATS[self.dtype])
        shape = self.shape if row is None else self.shape[1:]
        size = math.prod(shape)
        offset = self.offset + (row or 0) * size * dtype.itemsize
        # safetensors would map the file, and its pages would stay resident as a second copy.
        return np.fromfile(self.path, dtype, size, offset=offset).reshape(shape)


class Tensors:
    """Fetches a shard only when one of its tensors is looked up."""

    def __init__(self, files: Folder | Repository) -> None:
        self._files = files
        self._headers: dict[str, dict[str, StoredTensor]] = {}
        try:
            self._headers[_SINGLE] = _read_header(files.fetch(_SINGLE))
            self._shards = dict.fromkeys(self._headers[_SINGLE], _SINGLE)
        except FileNotFoundError as no_single:
            self._shards = _read_index(_fetch_index(files, no_single))
        self.names = list(self._shards)

    def __getitem__(self, name: str) -> StoredTensor:
        if name not in self._shards:
            raise ValueError(f"the checkpoint has no tensor {name}")
        shard = self._shards[name]
        if shard not in self._headers:
            try:
                self._headers[shard] = _read_header(self._files.fetch(shard))
            except FileNotFoundError as error:
                raise FileNotFoundError(f"{error}, the shard that holds {name}") from error
        if name not in self._headers[shard]:
            raise ValueError(f"{shard} has no tensor {name}, although {_INDEX} places it there")
        return self._headers[shard][name]


def _fetch_index(files: Folder | Repository, no_single: FileNotFoundError) -> Path:
    try:
        return files.fetch(_INDEX)
    except FileNotFoundError as no_index:
        advice = "Only safetensors are read, not .bin weights"
        if isinstance(files, Folder):
            if any(files.path.glob("model-*.safetensors")):
                advice = "Its shards cannot be read without their index"
            elif any(files.path.glob("*.bin")):
                advice = "It has only .bin weights: load and save it with transformers to convert"
        raise FileNotFoundError(f"{no_single}, and {no_index}. {advice}") from no_index


def _read_index(path: Path) -> dict[str, str]:
    shards = read_json_object(path).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError(f"{path} must have a weight_map from tensor names to file names")
    for name, shard in shards.items():
        if not isinstance(shard, str) or Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise ValueError(f"{path}: {name} must map to a file in the checkpoint, got {shard!r}")
    return shards


def _read_header(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        try:
            # Opening checks the header, and every tensor's extent against the file's size.
            safe_open(path, framework="numpy")
        except SafetensorError as error:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise ValueError(f"{path} is a Git LFS pointer: run `git lfs pull`") from None
            raise ValueError(f"{path} is truncated or corrupt: {error}") from None
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    return {
        name: StoredTensor(
            name, path, start + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"]
        )
        for name, entry in header.items()
        if name != "__metadata__"
    }
