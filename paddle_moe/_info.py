"""The `paddle-moe info` command."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import __version__, _gpu
from ._library import prebuilt_library
from ._stamp import check_library, paddle_build
from ._toolchain import BuildError, architectures, find_cuda, find_cutlass, find_cxx, find_ninja
from .build import _find_or_plan


def _gpus() -> str:
    if names := _gpu.names():
        return ", ".join(names)
    if _gpu.driver_is_present():
        raise BuildError(
            "an NVIDIA driver is installed, but Paddle sees no GPU: install paddlepaddle-gpu in "
            "place of paddlepaddle, and check CUDA_VISIBLE_DEVICES"
        )
    return "none"


def _paddle_kernels() -> str:
    if problem := _gpu.missing_kernels_problem():
        raise BuildError(problem)
    return "work"


def _back_end() -> str:
    setting = os.environ.get("PADDLE_MOE_BACKEND") or "auto"
    if setting not in ("auto", "portable"):
        raise BuildError(f"PADDLE_MOE_BACKEND must be auto or portable, got {setting}")
    if not _gpu.is_default_device():
        return "CPU"
    if not architectures():
        raise BuildError(
            "the ops are built for the CPU alone, because PADDLE_MOE_ARCHS says so or the GPU is "
            "older than sm_75: unset it, or call paddle.set_device('cpu')"
        )
    if _gpu.capability() == 90 and setting == "auto":
        return "Hopper (portable for float32 and for sizes that are not multiples of 8)"
    return "portable GPU"


def _library() -> str:
    library = prebuilt_library()
    if library is None:
        found = _find_or_plan()
        return str(found) if isinstance(found, Path) else f"will build in {found.workspace}"
    built_for = check_library(library).architectures
    if missing := set(architectures()) - set(built_for):
        raise BuildError(
            f"{library} has no code for sm_{min(missing)}: rebuild it with "
            f"`paddle-moe build --archs {','.join(architectures())} --output FILE`"
        )
    return f"{library} (PADDLE_MOE_LIBRARY)"


def _build_tools() -> dict[str, Callable[[], object]]:
    if prebuilt_library():
        return {}
    tools: dict[str, Callable[[], object]] = {
        "C++ compiler": lambda: find_cxx().version,
        "Ninja": find_ninja,
    }
    if _gpu.count():
        tools |= {"CUDA compiler": lambda: find_cuda().nvcc.version, "CUTLASS": find_cutlass}
    return {name: partial(_tool, find) for name, find in tools.items()}


def _tool(find: Callable[[], object]) -> object:
    try:
        return find()
    except BuildError:
        # Without a compiler this raises the same problem, and adds what the cache holds.
        if isinstance(_find_or_plan(), Path):
            return "none; not needed, since the library is built"
        raise


def run() -> bool:
    """Prints the report, and returns whether all is well. It builds and loads nothing."""
    questions: dict[str, Callable[[], object]] = {
        "paddle_moe": lambda: __version__,
        "Python": platform.python_version,
        "Paddle": paddle_build,
        "GPU": _gpus,
        **({"Paddle's kernels": _paddle_kernels} if _gpu.is_default_device() else {}),
        **_build_tools(),
        "Back end": _back_end,
        "Library": _library,
    }
    problems: list[str] = []
    for name, answer in questions.items():
        try:
            print(f"{name:<17}{answer()}")
        except BuildError as problem:
            if str(problem) not in problems:
                problems.append(str(problem))
            print(f"{name:<17}see problem {problems.index(str(problem)) + 1}")
    print()
    for number, text in enumerate(problems, 1):
        print(f"Problem {number}: {text}")
    if not problems:
        print("No problems found.")
    return not problems
