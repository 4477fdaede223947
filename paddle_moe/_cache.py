"""The folders that libraries are kept in, and the lock on a build."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ._toolchain import BuildError


def folders() -> list[Path]:
    """In order of preference. They need not exist."""
    if setting := os.environ.get("PADDLE_MOE_CACHE"):
        return [Path(os.path.expanduser(setting)).absolute()]
    base = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    # "~" stays for a user with no home, as in a container started with a bare user id.
    usual = [] if base.startswith("~") else [Path(base, "paddle_moe").absolute()]
    spare = _spare_folder()
    return usual + ([spare] if spare and not _is_open_to_others(spare) else [])


def is_spare(folder: Path) -> bool:
    """Whether this is the temporary folder that stands in for a home that cannot be written."""
    return folder == _spare_folder()


def _spare_folder() -> Path | None:
    try:
        return Path(tempfile.gettempdir(), f"paddle_moe-{os.getuid()}")
    except FileNotFoundError:  # nowhere is writable
        return None


def _is_open_to_others(folder: Path) -> bool:
    """Anyone can make a folder in /tmp, and we run the code that we find in it."""
    try:
        status = folder.lstat()
    except FileNotFoundError:
        return False
    writable = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or bool(writable)


def libraries() -> list[Path]:
    """Every cached library, whatever it was built for."""
    found: list[Path] = []
    for folder in folders():
        with contextlib.suppress(OSError):
            found += sorted(folder.glob("*/paddle_moe_ops-*.so"))
    return found


def writable_workspace(name: str) -> Path:
    """Chooses where to build, and creates nothing."""
    candidates = folders()
    for workspace in (folder / name for folder in candidates):
        nearest = next(path for path in (workspace, *workspace.parents) if os.path.exists(path))
        if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
            return workspace
    raise BuildError(
        f"cannot write to {' or '.join(map(str, candidates)) or 'any cache'}, so the ops cannot "
        "be built. Set PADDLE_MOE_CACHE to a writable folder, or PADDLE_MOE_LIBRARY to a library "
        "made with `paddle-moe build --output FILE`."
    )


@contextlib.contextmanager
def locked(workspace: Path, *, on_wait: Callable[[], None]) -> Iterator[int]:
    """Creates and locks the workspace, and yields the lock's file descriptor.

    The system drops the lock when its last holder dies, so it is never stale. Compilers that
    inherit the descriptor and outlive a killed build keep the next one out until they are done.
    """
    if is_spare(cache := workspace.parent):
        cache.mkdir(mode=0o700, exist_ok=True)
        if _is_open_to_others(cache):
            raise PermissionError(f"another user can write to {cache}")
    workspace.mkdir(parents=True, exist_ok=True)
    with (workspace / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield lock.fileno()
        finally:
            # Closing is not enough if a compiler has started a server, as sccache does.
            fcntl.flock(lock, fcntl.LOCK_UN)
