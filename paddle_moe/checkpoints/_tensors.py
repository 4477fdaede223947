"""Tensors by name, from one safetensors file or from shards."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from .._dtypes import FLOATS
from ._files import Folder, Repository, read_json_object

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
FLOAT_CODES, FP8, E8M0 = ("F32", "F16", "BF16"), "F8_E4M3", "F8_E8M0"
_DTYPES = {
    **dict(zip(FLOAT_CODES, FLOATS.values(), strict=True)),
    **dict.fromkeys((FP8, E8M0, "U8", "I8"), np.uint8),  # We only move their bits.
    "I32": np.int32,
    "I64": np.int64,
}


@contextlib.contextmanager
def naming(tensor: str) -> Iterator[None]:
    """The messages of `cast` and of the codings go on from a tensor's name."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{tensor} {error}") from None


def cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        result = values.astype(dtype, copy=False)
    if dtype == np.float16 and result is not values and np.isfinite(values[np.isinf(result)]).any():
        raise ValueError("has values too large for float16: use bfloat16 or float32")
    return result


@dataclass(frozen=True)
class StoredTensor:
    """Its methods take the whole tensor, or one index of its first axis."""

    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]
    code: str  # of its dtype, in safetensors

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(_DTYPES[self.code])

    def read(self, row: int | None = None) -> np.ndarray:
        shape, offset = self._locate(row)
        # safetensors would map the file, and its pages would stay resident as a second copy.
        return np.fromfile(self.path, self.dtype, math.prod(shape), offset=offset).reshape(shape)

    def mapped(self, row: int | None = None) -> np.ndarray:
        """For a caller that copies a part of it. Only the pages that it touches are read."""
        shape, offset = self._locate(row)
        return np.memmap(self.path, self.dtype, "r", offset, shape)

    def write(self, values: np.ndarray, row: int | None = None) -> None:
        shape, offset = self._locate(row)
        with self.path.open("r+b") as file:
            file.seek(offset)
            file.write(cast(values, self.dtype).reshape(shape).tobytes())

    def _locate(self, row: int | None) -> tuple[tuple[int, ...], int]:
        shape = self.shape if row is None else self.shape[1:]
        return shape, self.offset + (row or 0) * math.prod(shape) * self.dtype.itemsize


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

    def shards(self) -> list[str]:
        return sorted(set(self._shards.values()))

    def __contains__(self, name: str) -> bool:
        return name in self._shards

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
