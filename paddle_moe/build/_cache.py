"""The folders that libraries are kept in, and the lock on a build."""

from __future__ import annotations

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ._errors import BuildError
from ._permissions import FILE_MODE, FOLDER_MODE, exposure, make_folder


def _folders() -> list[Path]:
    """In order of preference. They need not exist, and others may be able to write to them."""
    if setting := os.environ.get("PADDLE_MOE_CACHE"):
        return [Path(os.path.expanduser(setting)).absolute()]
    base = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    # "~" is not expanded for a user with no home, as in a container given only a user id.
    usual = [] if base.startswith("~") else [Path(base, "paddle_moe").absolute()]
    spare = _spare_folder()
    return usual + ([spare] if spare else [])


def is_spare(folder: Path) -> bool:
    """Whether this is the temporary folder that is used when the home is not writable."""
    return folder == _spare_folder()


def _spare_folder() -> Path | None:
    try:
        return Path(tempfile.gettempdir(), f"paddle_moe-{os.getuid()}")
    except FileNotFoundError:  # No temporary folder is writable.
        return None


def libraries(pattern: str = "*/paddle_moe_ops-*.so") -> list[Path]:
    """The cached libraries, whatever they were built for and whoever can write to them."""
    found: list[Path] = []
    for folder in _folders():
        with contextlib.suppress(OSError):
            found += sorted(folder.glob(pattern))
    return found


def distrust(library: Path) -> str | None:
    """Why a cached library must not be loaded, or None."""
    return exposure(library.parent.parent, library.parent, library)


def writable_workspace(name: str) -> tuple[Path, list[str]]:
    """Chooses where to build, and says why it passed over other folders. It creates nothing."""
    reasons = []
    for workspace in (folder / name for folder in _folders()):
        nearest = next(path for path in (workspace, *workspace.parents) if os.path.exists(path))
        if refusal := _refusal(workspace):
            reasons.append(refusal)
        elif nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
            return workspace, reasons
        else:
            reasons.append(f"cannot write to {workspace.parent}")
    raise BuildError(
        f"{'; '.join(reasons) or 'there is no cache'}, so the ops cannot be built. Set "
        "PADDLE_MOE_CACHE to a writable folder of your own, or PADDLE_MOE_LIBRARY to a library "
        "made with `paddle-moe build --output FILE`."
    )


def _refusal(workspace: Path) -> str | None:
    """Any file in the workspace may end up in the library, so all of them count."""
    inside = (Path(top, name) for top, dirs, files in os.walk(workspace) for name in dirs + files)
    if found := exposure(workspace.parent, workspace, *inside):
        return f"{found} and could plant code there (`chmod -R go-w` closes a folder of yours)"
    return None


@contextlib.contextmanager
def locked(workspace: Path, *, on_wait: Callable[[], None]) -> Iterator[int]:
    """Creates and locks the workspace, and yields the lock's file descriptor.

    The system drops the lock when its last holder dies, so it is never stale. Compilers that
    inherit the descriptor hold the lock too, so the next build waits even if this one is killed.
    """
    make_folder(workspace.parent, 0o700 if is_spare(workspace.parent) else FOLDER_MODE)
    make_folder(workspace)
    if refusal := _refusal(workspace):  # Someone may have made it since it was chosen.
        raise PermissionError(refusal)
    (workspace / "lock").touch(FILE_MODE)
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
