"""What Paddle's allocator has handed out on the current device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from .. import _gpu


def _statistic(action: str) -> Any:
    on_gpu = _gpu.is_default_device()
    name = f"{'device' if on_gpu else 'host'}_memory_stat_{action}_value"
    index = int(paddle.get_device().partition(":")[2]) if on_gpu else 0
    return getattr(paddle.base.core, name)("Allocated", index)


def allocated_bytes() -> int:
    return int(_statistic("current"))


def peak_bytes(call: Callable[[], Any]) -> int | None:
    """The most that `call` adds to what is allocated, or None if there is no room to find out."""
    if hasattr(paddle.base.core, "device_memory_stat_reset_peak_value"):
        _statistic("reset_peak")
    try:
        # Paddle 2.6 cannot reset its high-water mark, so fill up to the mark.
        ballast = paddle.empty([max(1, _statistic("peak") - allocated_bytes())], "uint8")
        before = allocated_bytes()
        call()
        del ballast
    except MemoryError:
        return None
    if _gpu.is_default_device():
        paddle.device.cuda.empty_cache()
    return int(_statistic("peak")) - before
