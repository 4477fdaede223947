"""Finds the compilers, and decides which GPU architectures to build for."""

from __future__ import annotations

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import paddle

from . import _gpu

_OLDEST_CAPABILITY = 75
_PREBUILT = "or run `paddle-moe build --output FILE` elsewhere and set PADDLE_MOE_LIBRARY"


class BuildError(RuntimeError):
    """The op library could not be built or loaded. The message gives the remedy."""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str


@dataclass(frozen=True)
class Cuda:
    nvcc: Compiler
    include_dirs: tuple[str, ...]
    library_dirs: tuple[str, ...]


def _output(command: list[str]) -> str:
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
    except (OSError, subprocess.CalledProcessError) as error:
        detail = getattr(error, "output", None) or error
        raise BuildError(f"`{shlex.join(command)}` failed: {detail}") from None


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise BuildError(f"cannot parse {variable}={os.environ[variable]}: {error}") from None


def nvcc_flags() -> list[str]:
    return _words("PADDLE_MOE_NVCC_FLAGS")


def job_count() -> int:
    setting = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    if not setting.strip().isdecimal():
        raise BuildError(f"MAX_JOBS must be a number of compilers, such as 4; got {setting!r}")
    return int(setting)


def find_cxx() -> Compiler:
    command = _words("CXX") or ["g++"]
    if not shutil.which(command[0]):
        raise BuildError(
            f"the C++ compiler {command[0]} was not found: install g++ 9 or later, name a compiler "
            f"in CXX, {_PREBUILT}"
        )
    if os.sep in command[0]:  # The build runs in another folder.
        command[0] = os.path.abspath(command[0])
    return Compiler(tuple(command), _output([*command, "--version"]).partition("\n")[0])


def find_cuda() -> Cuda:
    home = os.environ.get("CUDA_HOME")
    candidates = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    nvcc = next(filter(None, map(shutil.which, candidates)), None)
    if nvcc is None:
        raise BuildError(
            f"nvcc was not found (tried {', '.join(candidates)}): install CUDA Toolkit 12 or "
            f"later, set CUDA_HOME, {_PREBUILT}"
        )
    release = re.search(r"release (\d+)\.\d+, V(\S+)", _output([nvcc, "--version"]))
    if release is None or int(release[1]) < 12:
        found = release[2] if release else "of an unknown version"
        raise BuildError(f"{nvcc} is {found}: set CUDA_HOME to CUDA Toolkit 12 or later")
    # nvcc may be a wrapper script, so ask it where its toolkit is.
    settings = _output([nvcc, "--dryrun", "-x", "cu", os.devnull])

    def paths(flag: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(re.findall(rf'"(?:{flag})([^"]+)"', settings)))

    includes = paths("-I")
    includes += tuple(f"{path}/cccl" for path in includes)
    return Cuda(Compiler((nvcc,), f"nvcc {release[2]}"), includes, paths("-L"))


def find_cutlass() -> Path:
    spec = importlib.util.find_spec("cutlass_library")
    headers = Path(spec.origin).parent / "source" / "include" if spec and spec.origin else None
    if headers is None or not headers.is_dir():
        raise BuildError("the CUTLASS headers were not found: pip install 'nvidia-cutlass>=4.2,<5'")
    return headers


def find_ninja() -> str:
    # pip puts it beside the interpreter, which is not on PATH unless the environment is activated.
    folder = importlib.import_module("ninja").BIN_DIR if importlib.util.find_spec("ninja") else None
    ninja = shutil.which("ninja", path=folder) or shutil.which("ninja")
    if ninja is None:
        raise BuildError("ninja was not found: pip install ninja")
    return ninja


def architectures(setting: str | None = None) -> tuple[str, ...]:
    """Such as ("80", "90a"): from `setting`, PADDLE_MOE_ARCHS or the visible GPUs. () means CPU."""
    setting = setting or os.environ.get("PADDLE_MOE_ARCHS")
    if not setting:
        present = {_gpu.capability(index) for index in range(_gpu.count())}
        return _names({each for each in present if each >= _OLDEST_CAPABILITY})
    if setting.strip().lower() == "cpu":
        return ()
    words = re.split(r"[,;\s]+", setting.strip().lower())
    numbers = [re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)a?", word) for word in words]
    wanted = {int(number[1] + number[2]) if number else 0 for number in numbers}
    if min(wanted) < _OLDEST_CAPABILITY:
        raise BuildError(
            f"the architectures (PADDLE_MOE_ARCHS or --archs) must be cpu or a list from "
            f"{_OLDEST_CAPABILITY} up, such as 80,90; got {setting!r}"
        )
    if not paddle.is_compiled_with_cuda():
        raise BuildError(
            f"building for {setting} needs paddlepaddle-gpu, but Paddle {paddle.__version__} here "
            "is the CPU build"
        )
    return _names(wanted)


def _names(capabilities: set[int]) -> tuple[str, ...]:
    return tuple("90a" if each == 90 else str(each) for each in sorted(capabilities))


@dataclass(frozen=True)
class Toolchain:
    cxx: Compiler
    cuda: Cuda | None
    architectures: tuple[str, ...]

    @staticmethod
    def find(architectures: tuple[str, ...]) -> Toolchain:
        return Toolchain(find_cxx(), find_cuda() if architectures else None, architectures)
