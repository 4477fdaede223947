"""Calls an op through Paddle's eager dispatch, in a way that lets the program end.

The dispatch aborts the process if a daemon thread comes back from an op after Python has begun to
shut down. So the exit waits for the threads that are inside, and ends those that come later.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")

_inside: set[int] = set()
_exiting_thread: int | None = None


def dispatch(op: Callable[..., _Result], *arguments: Any) -> _Result:
    thread = threading.get_ident()
    try:
        _inside.add(thread)
        if _exiting_thread not in (None, thread):
            raise SystemExit  # This ends only the thread, and prints nothing.
        return op(*arguments)
    finally:
        _inside.discard(thread)


@atexit.register
def _finish_calls() -> None:
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    while _inside:
        time.sleep(0.001)


os.register_at_fork(after_in_child=_inside.clear)
