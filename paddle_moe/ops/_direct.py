"""Calls an op's C++ function without Paddle's dispatch. See custom_ops/ops/direct_call.cc."""

from __future__ import annotations

import atexit
import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from ..build._library import load_ops

DirectCall = Callable[[Sequence[Any], Sequence[int], Sequence[float]], list[Tensor] | None]


def bind(registered_name: str) -> DirectCall:
    library = ctypes.PyDLL(load_ops())  # It is already loaded, so this opens no second copy.
    entry = getattr(library, "paddle_moe_bind", None)
    if entry is None:  # built without Python's headers
        return _decline
    atexit.register(library.paddle_moe_finish_calls)  # Running it more than once is harmless.
    entry.argtypes, entry.restype = (ctypes.c_char_p, ctypes.py_object), ctypes.py_object
    return entry(registered_name.encode(), paddle.is_grad_enabled) or _decline


def _decline(*_: Any) -> None:
    return None
