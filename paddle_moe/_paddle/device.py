"""Streams and memory of the current device."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import paddle

_core: Any = paddle.base.core


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured."""
    return _core.is_cuda_graph_capturing()


def paddle_stream() -> int:
    """The handle of the current CUDA stream."""
    return int(paddle.device.current_stream().stream_base.cuda_stream)


def eager_mode() -> AbstractContextManager[None]:
    return paddle.base.dygraph.guard()


def allocated_bytes(gpu: int | None, statistic: str) -> int:
    """The "current" or "peak" allocation on the GPU of this index, or with None on the host."""
    return int(_memory_statistic(gpu, statistic))


def reset_peak(gpu: int | None) -> None:
    """Does nothing on Paddle 2.6, which cannot."""
    if hasattr(_core, "device_memory_stat_reset_peak_value"):
        _memory_statistic(gpu, "reset_peak")


def _memory_statistic(gpu: int | None, action: str) -> Any:
    name = f"{'host' if gpu is None else 'device'}_memory_stat_{action}_value"
    return getattr(_core, name)("Allocated", gpu or 0)
