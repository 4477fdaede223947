"""The `paddle-moe info` command."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path

import paddle

from .. import __version__, _gpu
from . import _compatibility
from ._architectures import HOPPER, architectures, has_sm80_kernels
from ._builder import find_or_plan
from ._errors import BuildError
from ._library import prebuilt_library
from ._stamp import Stamp, check_library, paddle_build
from ._toolchain import dotted, find_cuda, find_cutlass, find_cxx, find_ninja, release_of

_FIRST_TO_OVERLAP = (12, 3)  # the first CUDA whose graphs can capture a dependent launch


def _unless(problem: str | None, answer: str) -> str:
    if problem:
        raise BuildError(problem)
    return answer


def _gpus() -> str:
    if names := _gpu.names():
        return ", ".join(names)
    if not _gpu.driver_is_present():
        return "none"
    if not paddle.is_compiled_with_cuda():
        remedy = "install paddlepaddle-gpu in place of paddlepaddle"
    else:
        too_old = _compatibility.paddle_driver_problem(paddle.version.cuda())
        remedy = too_old or "check CUDA_VISIBLE_DEVICES"
    raise BuildError(f"an NVIDIA driver is installed, but Paddle sees no GPU: {remedy}")


def _driver() -> str:
    release = _gpu.driver_release()
    answer = f"supports CUDA {dotted(release)}" if release else "unknown"
    return _unless(_compatibility.driver_problem(_stamp()), answer)


def _paddle_kernels() -> str:
    return _unless(_gpu.missing_kernels_problem(), "work")


def _back_end() -> str:
    setting = os.environ.get("PADDLE_MOE_BACKEND") or "auto"
    if setting not in ("auto", "sm80", "sm86", "portable"):
        raise BuildError(f"PADDLE_MOE_BACKEND must be auto, sm80, sm86 or portable, got {setting}")
    if not _gpu.is_default_device():
        return "CPU"
    stamp = _stamp()
    if not stamp.architectures:
        raise BuildError(
            "the ops are built for the CPU alone, because PADDLE_MOE_ARCHS or PADDLE_MOE_LIBRARY "
            "says so or the GPU is older than sm_75: unset them, or call paddle.set_device('cpu')"
        )
    card = _gpu.capability()
    limits = "portable for float32 and for sizes that are not multiples of 8"
    if card == 90 and setting == "auto":
        return _unless(_compatibility.hopper_problem(stamp), f"Hopper ({limits})")
    if setting != "portable" and has_sm80_kernels(stamp.architectures, str(card)):
        return f"sm80 ({limits})"
    if setting not in ("auto", "portable"):
        raise BuildError(
            f"PADDLE_MOE_BACKEND is {setting}, but the op library has no sm80 kernels for sm_{card}"
            ". They need sm_80 or later, and on Hopper a build with PADDLE_MOE_ARCHS=80,90"
        )
    return "portable GPU"


def _stamp() -> Stamp:
    """The stamp of the library that would be loaded, whether or not it is built yet."""
    found = prebuilt_library() or find_or_plan()
    return check_library(found) if isinstance(found, Path) else found.stamp


def _library() -> str:
    if library := prebuilt_library():
        check_library(library)
        return f"{library} (PADDLE_MOE_LIBRARY)"
    found = find_or_plan()
    if isinstance(found, Path):
        return str(found)
    return "; ".join([f"will build in {found.workspace}", *found.passed_over])


def _gpu_code() -> str:
    stamp = _stamp()
    if not stamp.architectures:
        return "none"
    answer = f"{stamp.target}, by {stamp.toolkit}"
    releases = filter(None, [release_of(stamp.toolkit), _gpu.driver_release()])
    if HOPPER in stamp.architectures and any(each < _FIRST_TO_OVERLAP for each in releases):
        answer += (
            f"; launches overlap only with toolkit and driver from {dotted(_FIRST_TO_OVERLAP)}"
        )
    problem = _compatibility.card_problem(stamp) or _compatibility.speed_problem(stamp)
    return _unless(problem, answer)


def _build_tools() -> dict[str, Callable[[], object]]:
    if prebuilt_library():
        return {}
    tools: dict[str, Callable[[], object]] = {
        "C++ compiler": lambda: find_cxx().version,
        "Ninja": find_ninja,
    }
    if _gpu.count():
        tools["CUDA compiler"] = lambda: find_cuda(architectures()).nvcc.version
        tools["CUTLASS"] = find_cutlass
    return {name: partial(_tool, find) for name, find in tools.items()}


def _tool(find: Callable[[], object]) -> object:
    try:
        return find()
    except BuildError:
        # Without a compiler this raises the same problem, and adds what the cache holds.
        if isinstance(find_or_plan(), Path):
            return "none that fits; not needed, since the library is built"
        raise


def run() -> bool:
    """Prints the report, and returns whether all is well. It builds and loads nothing."""
    questions: dict[str, Callable[[], object]] = {
        "paddle_moe": lambda: __version__,
        "Python": platform.python_version,
        "Paddle": paddle_build,
        "GPU": _gpus,
        **({"Driver": _driver} if _gpu.count() else {}),
        **({"Paddle's kernels": _paddle_kernels} if _gpu.is_default_device() else {}),
        **_build_tools(),
        "Back end": _back_end,
        "Library": _library,
        "GPU code": _gpu_code,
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
