"""Finds the compilers, and checks that they can build for the wanted cards."""

from __future__ import annotations

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ._architectures import HOPPER
from ._errors import BuildError

_PREBUILT = "or run `paddle-moe build --output FILE` elsewhere and set PADDLE_MOE_LIBRARY"
# The first toolkit for each card that 12.0 cannot build for. On Hopper 12.0 lacks `st.async`.
_FIRST_TOOLKITS = {
    HOPPER: (12, 1),
    **dict.fromkeys(["100", "101", "120"], (12, 8)),
    **dict.fromkeys(["103", "121"], (12, 9)),
    **dict.fromkeys(["88", "110"], (13, 0)),
}


def release_of(version: str) -> tuple[int, ...]:
    """(12, 6) for "nvcc 12.6.85"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def dotted(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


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


def find_cuda(architectures: tuple[str, ...] = ()) -> Cuda:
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
    _check_architectures(nvcc, release[2], architectures)
    # nvcc may be a wrapper script, so ask it where its toolkit is.
    settings = _output([nvcc, "--dryrun", "-x", "cu", os.devnull])

    def paths(flag: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(re.findall(rf'"(?:{flag})([^"]+)"', settings)))

    includes = paths("-I")
    includes += tuple(f"{path}/cccl" for path in includes)
    return Cuda(Compiler((nvcc,), f"nvcc {release[2]}"), includes, paths("-L"))


def _check_architectures(nvcc: str, version: str, architectures: tuple[str, ...]) -> None:
    """The compiler's own error would come only after minutes, and would not name the remedy."""
    hardest = max(architectures, key=lambda each: _FIRST_TOOLKITS.get(each, ()), default="")
    if release_of(version) < (first := _FIRST_TOOLKITS.get(hardest, ())):
        raise BuildError(
            f"building for sm_{hardest} needs CUDA Toolkit {dotted(first)} or later, but {nvcc} "
            f"is {version}: set CUDA_HOME to a newer toolkit, {_PREBUILT}"
        )
    known = _output([nvcc, "--list-gpu-code"]).split()
    for each in architectures:
        if f"sm_{each.removesuffix('a')}" not in known:
            raise BuildError(
                f"{nvcc} is {version}, which builds for {', '.join(known)} but not for sm_{each}: "
                "set CUDA_HOME to a toolkit that does, or PADDLE_MOE_ARCHS to an older card, "
                "whose code newer ones can run"
            )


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


@dataclass(frozen=True)
class Toolchain:
    cxx: Compiler
    cuda: Cuda | None
    architectures: tuple[str, ...]

    @staticmethod
    def find(architectures: tuple[str, ...]) -> Toolchain:
        cuda = find_cuda(architectures) if architectures else None
        return Toolchain(find_cxx(), cuda, architectures)
