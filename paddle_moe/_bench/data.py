"""Random inputs of any size, made without Paddle's own kernels, and their values in NumPy."""

from __future__ import annotations

import ctypes
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import paddle

from .. import _gpu
from .._dtypes import FLOATS, float_name, to_numpy, to_tensor
from . import driver

_SLICE_OFFSET = 1021
_PIECE = 1 << 20
LORA_SCALE = 2.0


@dataclass
class Values:
    tensor: paddle.Tensor
    exact: np.ndarray


class Matrices(NamedTuple):
    """The weights of some SwiGLU experts."""

    w_in: Values  # [count, H, 2I]
    w_out: Values  # [count, I, H]


class Adapters(NamedTuple):
    """Named as the parameters of `Experts` are."""

    lora_in_a: Values
    lora_in_b: Values
    lora_out_a: Values
    lora_out_b: Values


class Source:
    def __init__(self, dtype: str, random: np.random.Generator | None = None) -> None:
        self.dtype = dtype
        self.itemsize = np.dtype(FLOATS[dtype]).itemsize
        self.random = random or np.random.default_rng(0)

    def in_dtype(self, dtype: str | None) -> Source:
        """Shares this source's random generator, so that the dtype changes only the rounding."""
        return Source(dtype or self.dtype, self.random)

    def draw(self, *shape: int, scale: float = 1.0) -> np.ndarray:
        """Normal values, on all cores. They do not depend on how many cores there are."""
        values = np.empty(math.prod(shape), FLOATS[self.dtype])
        pieces = np.split(values, range(_PIECE, len(values), _PIECE))

        def fill(piece: np.ndarray, seed: int) -> None:
            piece[:] = scale * np.random.default_rng(seed).standard_normal(len(piece), np.float32)

        with ThreadPoolExecutor() as pool:
            list(pool.map(fill, pieces, self.random.integers(1 << 62, size=len(pieces))))
        return values.reshape(shape)

    def normal(self, *shape: int, scale: float = 1.0) -> Values:
        values = self.draw(*shape, scale=scale)
        return Values(to_tensor(values), values)

    def stack(self, count: int, *shape: int, scale: float = 1.0) -> Values:
        """[count, *shape], as overlapping slices of one draw: drawing 20 GB would take minutes."""
        size = math.prod(shape)
        pool = self.normal(size + (count - 1) * _SLICE_OFFSET, scale=scale)

        def slices(array: np.ndarray) -> np.ndarray:
            windows = np.lib.stride_tricks.sliding_window_view(array, size)
            return windows[::_SLICE_OFFSET].reshape(count, *shape)

        exact = slices(pool.exact.astype(np.float64))
        if not _gpu.is_default_device():
            return Values(to_tensor(slices(pool.exact)), exact)
        tensor = paddle.empty([count, *shape], self.dtype)
        for i in range(count):
            source = pool.tensor.data_ptr() + i * _SLICE_OFFSET * self.itemsize
            driver.copy(tensor.data_ptr() + i * size * self.itemsize, source, size * self.itemsize)
        paddle.device.synchronize()
        return Values(tensor, exact)

    def matrices(self, count: int, hidden: int, inner: int) -> Matrices:
        w_in = self.stack(count, hidden, 2 * inner, scale=hidden**-0.5)
        return Matrices(w_in, self.stack(count, inner, hidden, scale=inner**-0.5))

    def adapters(self, count: int, hidden: int, inner: int, rank: int) -> Adapters:
        """Each pair adds half of what its matrix gives, so that a check would miss neither."""
        stacks = []
        for inputs, outputs in ((hidden, 2 * inner), (inner, hidden)):
            stacks.append(self.stack(count, inputs, rank, scale=inputs**-0.5))
            stacks.append(self.stack(count, rank, outputs, scale=0.5 / LORA_SCALE * rank**-0.5))
        return Adapters(*stacks)

    def copies(
        self, count: int, *shape: int, scale: float = 1.0
    ) -> tuple[list[paddle.Tensor], np.ndarray]:
        """One draw at several addresses, and its values."""
        drawn = self.normal(*shape, scale=scale)
        return [drawn.tensor, *(to_tensor(drawn.exact) for _ in range(count - 1))], drawn.exact

    def logits(self, tokens: int, bias: np.ndarray) -> np.ndarray:
        return self.random.standard_normal((tokens, len(bias)), np.float32) + bias


def expert_bias(experts: int, skew: float) -> np.ndarray:
    """Normal quantiles rather than draws, so that every program sees the same skew."""
    quantiles = [NormalDist().inv_cdf((e + 0.5) / experts) for e in range(experts)]
    return skew * np.array(quantiles, np.float32)


def variants(tokens: int) -> int:
    """How many routings to time in turn. With one, the few experts in use would stay cached."""
    if _gpu.is_default_device():
        return 8 if tokens <= 1024 else 2
    return 8 if tokens <= 16 else 1


def checked_rows(count: int, size: int = 4) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, size).astype(int))


def sliced(stack: paddle.Tensor, index: int) -> paddle.Tensor:
    """A copy of stack[index : index + 1]."""
    dtype = float_name(stack.dtype)
    tensor = paddle.empty([1, *stack.shape[1:]], dtype)
    size = math.prod(tensor.shape) * np.dtype(FLOATS[dtype]).itemsize
    copy = driver.copy if stack.place.is_gpu_place() else ctypes.memmove
    copy(tensor.data_ptr(), stack.data_ptr() + index * size, size)
    return tensor


def read_rows(tensor: Any, rows: np.ndarray) -> np.ndarray:
    """Some rows of a tensor seen as a matrix, without bringing the rest to the host."""
    if not isinstance(tensor, paddle.Tensor):  # A peer's result may be torch's.
        return tensor.reshape(-1, tensor.shape[-1])[rows.tolist()].cpu().double().numpy()
    dtype = np.dtype(FLOATS[float_name(tensor.dtype)])
    size = tensor.shape[-1] * dtype.itemsize
    read = driver.read if tensor.place.is_gpu_place() else ctypes.string_at
    pieces = [read(tensor.data_ptr() + int(row) * size, size) for row in rows]
    return np.frombuffer(b"".join(pieces), dtype).reshape(len(rows), -1).astype(np.float64)


def worst_error(result: paddle.Tensor, rows: np.ndarray, expected: np.ndarray) -> float:
    return relative_error(to_numpy(result).reshape(-1, expected.shape[-1])[rows], expected)


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The relative error of the worst row."""
    actual = actual.astype(np.float64)
    sizes = np.maximum(np.linalg.norm(expected, axis=1), np.finfo(np.float32).tiny)
    return float(np.max(np.linalg.norm(actual - expected, axis=1) / sizes))
