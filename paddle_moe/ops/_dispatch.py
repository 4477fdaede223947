"""Calls an op through Paddle's eager dispatch, in a way that lets the program end.

The dispatch aborts the process if a daemon thread comes back from an op after Python has begun to
shut down. So the exit waits for the threads that are inside, and ends those that come later.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from typing import Any

import paddle
from paddle import Tensor

_inside: set[int] = set()
_exiting_thread: int | None = None


def dispatch(registered_name: str, *arguments: Any) -> list[Tensor]:
    thread = threading.get_ident()
    try:
        _inside.add(thread)
        if _exiting_thread not in (None, thread):
            raise SystemExit  # This ends only the thread, and prints nothing.
        outputs: list[Tensor] = paddle.base.core.eager._run_custom_op(registered_name, *arguments)
        return outputs
    finally:
        _inside.discard(thread)


@atexit.register
def _finish_calls() -> None:
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    while _inside:
        time.sleep(0.001)


os.register_at_fork(after_in_child=_inside.clear)
