"""What Paddle's allocator has handed out on the current device."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

import paddle

from .. import _gpu
from .._paddle import device


def _current_gpu() -> int | None:
    return int(paddle.get_device().partition(":")[2]) if _gpu.is_default_device() else None


def allocated_bytes(statistic: str = "current") -> int:
    return device.allocated_bytes(_current_gpu(), statistic)


def settled_bytes() -> int:
    """What is allocated once garbage is gone. Freed during a measurement, it would hide a rise."""
    gc.collect()
    return allocated_bytes()


def peak_bytes(call: Callable[[], Any]) -> int | None:
    """The most that `call` adds to what is allocated, or None if there is no room to find out."""
    settled = settled_bytes()
    device.reset_peak(_current_gpu())
    try:
        # Paddle 2.6 cannot reset its high-water mark, so fill up to the mark.
        ballast = paddle.empty([max(1, allocated_bytes("peak") - settled)], "uint8")
        before = allocated_bytes()
        call()
        del ballast
    except MemoryError:
        return None
    if _gpu.is_default_device():
        paddle.device.cuda.empty_cache()
    return allocated_bytes("peak") - before
