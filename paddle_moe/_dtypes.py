"""Dtypes by name, and arrays between NumPy and Paddle without a Paddle kernel."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import paddle

DTypeLike = Any  # a name, or a Paddle or NumPy dtype

FLOATS: dict[str, Any] = {
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
}
# How Paddle's releases print their dtypes; to NumPy it passes bfloat16 as uint16.
_SPELLINGS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "uint16": "bfloat16"}


def float_name(dtype: DTypeLike, argument: str = "dtype") -> str:
    """The key of `dtype` in FLOATS; None means Paddle's default dtype."""
    if dtype is None:
        dtype = paddle.get_default_dtype()
    name = getattr(dtype, "__name__", str(dtype)).rpartition(".")[2].lower()
    name = _SPELLINGS.get(name, name)
    if name not in FLOATS:
        raise ValueError(f"{argument} must be float32, float16 or bfloat16, got {dtype}")
    return name


def to_tensor(array: np.ndarray, place: Any = None) -> paddle.Tensor:
    array = np.ascontiguousarray(array)
    is_bfloat16 = array.dtype == ml_dtypes.bfloat16
    return paddle.to_tensor(array.view(np.uint16) if is_bfloat16 else array, place=place)


def to_numpy(tensor: paddle.Tensor) -> np.ndarray:
    array: np.ndarray = tensor.numpy()
    return array.view(ml_dtypes.bfloat16) if tensor.dtype == paddle.bfloat16 else array
