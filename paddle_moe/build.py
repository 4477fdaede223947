"""Finds the op library in the cache, or builds it there."""

from __future__ import annotations

import os
import platform
import time
from dataclasses import dataclass
from pathlib import Path

from . import _cache
from ._compile import Compilation
from ._stamp import Stamp, digest, read_sources
from ._steps import say
from ._toolchain import BuildError, Toolchain, architectures, nvcc_flags

__all__ = ["BuildError", "build_library"]


def build_library(*, archs: str | None = None) -> Path:
    """Returns the cached library for this Paddle, and builds it first if need be.

    `archs` is "cpu" or a list such as "80,90". The default is PADDLE_MOE_ARCHS, or else the GPUs
    that are visible.
    """
    found = _find_or_plan(archs)
    return found if isinstance(found, Path) else found.run()


def _find_or_plan(archs: str | None = None) -> Path | _Build:
    """The library if the cache has it, or else the build that would make it. Writes nothing."""
    sources, wanted = read_sources(), architectures(archs)
    stamp = Stamp.of(sources, wanted, nvcc_flags())
    try:
        toolchain = Toolchain.find(wanted)
        # Kernels do not depend on Paddle, so all builds with one toolchain share a workspace.
        workspace = f"{stamp.target}-{digest(toolchain, stamp.nvcc_flags, platform.machine())}"
        name = f"paddle_moe_ops-{digest(stamp)}.so"
        for folder in _cache.folders():
            if not stamp.objection_to(library := folder / workspace / name):
                return library
        build = _Build(toolchain, sources, stamp, _cache.writable_workspace(workspace) / name)
    except BuildError as obstacle:
        if substitute := _substitute(stamp):
            return substitute
        reasons = map(stamp.objection_to, _cache.libraries()[:3])
        notes = "".join(f"\nThe cache does not help: {reason}." for reason in reasons)
        raise BuildError(f"{obstacle}{notes}") from None
    # A build in the temporary folder would be repeated by every new container.
    return (_cache.is_spare(build.workspace.parent) and _substitute(stamp)) or build


def _substitute(stamp: Stamp) -> Path | None:
    """A library that will do although it is from another compiler, or for more GPUs."""
    return next((each for each in _cache.libraries() if not stamp.objection_to(each)), None)


@dataclass(frozen=True)
class _Build:
    toolchain: Toolchain
    sources: dict[str, bytes]
    stamp: Stamp
    library: Path

    @property
    def workspace(self) -> Path:
        return self.library.parent

    def run(self) -> Path:
        waiting = f"waiting for another process that is building the ops in {self.workspace}"
        try:
            with _cache.locked(self.workspace, on_wait=lambda: say(waiting)) as lock:
                if objection := self.stamp.objection_to(self.library):
                    if os.path.exists(self.library):
                        say(f"{objection}: replacing it")
                    self._compile(lock)
        except OSError as error:
            raise BuildError(
                f"cannot build in {self.workspace}: {error}. "
                "Set PADDLE_MOE_CACHE to a writable folder."
            ) from error
        return self.library

    def _compile(self, lock: int) -> None:
        started = time.monotonic()
        say(f"building the ops for {self.stamp.target}, once, in {self.workspace}")
        compilation = Compilation(self.toolchain, self.sources, self.stamp, self.workspace, lock)
        compilation.run(self.library)
        say(f"built in {time.monotonic() - started:.0f} s")
