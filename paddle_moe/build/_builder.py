"""Finds the op library in the cache, or builds it there."""

from __future__ import annotations

import os
import platform
import time
from dataclasses import dataclass, replace
from pathlib import Path

from . import _cache
from ._architectures import Coverage, architectures
from ._compatibility import driver_problem, speed_problem
from ._compile import Compilation
from ._errors import BuildError
from ._stamp import Stamp, digest, read_sources
from ._steps import say
from ._toolchain import Toolchain, nvcc_flags


def build_library(*, archs: str | None = None) -> Path:
    """Returns the cached library for this Paddle, and builds it first if need be.

    `archs` is "cpu" or a list such as "80,90". The default is PADDLE_MOE_ARCHS, or else the GPUs
    that are visible.
    """
    found = find_or_plan(archs)
    return found if isinstance(found, Path) else found.run()


def find_or_plan(archs: str | None = None) -> Path | _Build:
    """The library if the cache has it, or else the build that would make it. Writes nothing."""
    sources, wanted = read_sources(), architectures(archs)
    stamp = Stamp.of(sources, wanted, nvcc_flags())
    try:
        toolchain = Toolchain.find(wanted)
        # Kernels do not depend on Paddle, so all builds with one toolchain share a workspace.
        workspace = f"{stamp.target}-{digest(toolchain, stamp.nvcc_flags, platform.machine())}"
        name = f"paddle_moe_ops-{digest(stamp)}.so"
        for library in _cache.libraries(f"{workspace}/{name}"):
            if not _objection(stamp, library):
                return library
        folder, passed_over = _cache.writable_workspace(workspace)
    except BuildError as obstacle:
        # A library with only PTX for a card can run here, but not when `archs` asks for that card.
        if substitute := _substitute(stamp) or (not archs and _substitute(stamp, Coverage.PTX)):
            return substitute
        reasons = dict.fromkeys(_objection(stamp, each) for each in _cache.libraries()[:3])
        notes = "".join(f"\nThe cache does not help: {reason}." for reason in reasons)
        raise BuildError(f"{obstacle}{notes}") from None
    # A build in the temporary folder would be repeated by every new container.
    if _cache.is_spare(folder.parent) and (substitute := _substitute(stamp)):
        return substitute
    stamp = replace(stamp, toolkit=toolchain.cuda.nvcc.version if toolchain.cuda else "")
    return _Build(toolchain, sources, stamp, folder / name, passed_over)


def _substitute(stamp: Stamp, least: Coverage = Coverage.NATIVE) -> Path | None:
    """A cached library that can serve, although it is from another compiler or for other GPUs."""
    return next((each for each in _cache.libraries() if not _objection(stamp, each, least)), None)


def _objection(stamp: Stamp, library: Path, least: Coverage = Coverage.NATIVE) -> str | None:
    return _cache.distrust(library) or stamp.objection_to(library, least)


@dataclass(frozen=True)
class _Build:
    toolchain: Toolchain
    sources: dict[str, bytes]
    stamp: Stamp
    library: Path
    passed_over: list[str]  # why the caches that come first are not used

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
                "Set PADDLE_MOE_CACHE to a writable folder of your own."
            ) from error
        return self.library

    def _compile(self, lock: int) -> None:
        started = time.monotonic()
        # An old driver does not stop the build: the library may be for the CPU or another machine.
        for note in filter(None, [*self.passed_over, driver_problem(self.stamp)]):
            say(note)
        say(f"building the ops for {self.stamp.target}, once, in {self.workspace}")
        compilation = Compilation(self.toolchain, self.sources, self.stamp, self.workspace, lock)
        if problem := speed_problem(compilation.run(self.library)):
            say(problem)
        say(f"built in {time.monotonic() - started:.0f} s")
