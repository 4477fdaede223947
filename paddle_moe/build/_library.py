"""Registers the op library with Paddle, once."""

from __future__ import annotations

import os
import threading
import warnings
from pathlib import Path

import paddle

from .. import _gpu
from ._builder import build_library
from ._compatibility import hopper_problem
from ._errors import BuildError
from ._stamp import check_library

_lock = threading.Lock()
_loaded: str | None = None


def _renew_lock() -> None:
    """A forked child does not have the thread that may hold the lock."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def prebuilt_library() -> Path | None:
    setting = os.environ.get("PADDLE_MOE_LIBRARY")
    return Path(os.path.expanduser(setting)).absolute() if setting else None


def load_ops() -> str:
    """Builds the op library if need be, registers its ops and returns its path.

    Every op calls this. Call it yourself before `paddle.jit.load` or `paddle.inference`.
    """
    global _loaded
    if _loaded is None:
        with _lock:  # A second copy of the library would abort the process.
            if _loaded is None:
                library = prebuilt_library() or build_library()
                stamp = check_library(library)
                _loaded = _register(library)
                slow = hopper_problem(stamp) if _gpu.is_default_device() else None
                for problem in filter(None, [_gpu.missing_kernels_problem(), slow]):
                    warnings.warn(problem, RuntimeWarning, stacklevel=2)
    return _loaded


def _register(library: Path) -> str:
    try:
        paddle.utils.cpp_extension.load_op_meta_info_and_register_op(str(library))
    except (OSError, RuntimeError, ValueError) as error:
        raise BuildError(
            f"Paddle could not load {library}: {_remedy(library)}. Paddle said: {error}"
        ) from error
    return str(library)


def _remedy(library: Path) -> str:
    if os.statvfs(library).f_flag & os.ST_NOEXEC:
        variable = "PADDLE_MOE_LIBRARY" if prebuilt_library() else "PADDLE_MOE_CACHE"
        return f"its file system is mounted noexec, so point {variable} at another"
    if prebuilt_library():
        return "rebuild it on a system like this one, with `paddle-moe build --output FILE`"
    return "delete it, and it will be built again"
