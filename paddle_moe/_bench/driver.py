"""The few CUDA driver calls that Paddle lacks: events that can time, and raw copies."""

from __future__ import annotations

import ctypes
import functools
from ctypes import byref, c_float, c_size_t, c_void_p
from typing import Any

import paddle

from .._paddle.device import paddle_stream


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    if code := getattr(_library(), function)(*arguments):
        raise RuntimeError(f"{function} failed with CUDA error {code}")


def copy(target: int, source: int, size: int) -> None:
    addresses = c_void_p(target), c_void_p(source)
    _call("cuMemcpyDtoDAsync_v2", *addresses, c_size_t(size), c_void_p(paddle_stream()))


def read(source: int, size: int) -> bytes:
    paddle.device.synchronize()
    target = ctypes.create_string_buffer(size)
    _call("cuMemcpyDtoH_v2", target, c_void_p(source), c_size_t(size))
    return target.raw


class Event:
    def __init__(self) -> None:
        self._handle = c_void_p()
        _call("cuEventCreate", byref(self._handle), 0)

    def __del__(self) -> None:
        _library().cuEventDestroy_v2(self._handle)

    def record(self, stream: int) -> None:
        _call("cuEventRecord", self._handle, c_void_p(stream))

    def microseconds_since(self, start: Event) -> float:
        milliseconds = c_float()
        _call("cuEventSynchronize", self._handle)
        _call("cuEventElapsedTime", byref(milliseconds), start._handle, self._handle)
        return 1e3 * milliseconds.value
