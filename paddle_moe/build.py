"""Builds the op library: Ninja compiles the kernels, then cpp_extension binds and links them."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from filelock import FileLock, Timeout

from ._stamp import Stamp, digest, read_sources
from ._toolchain import BuildError, Toolchain, architectures, find_cutlass, find_ninja

__all__ = ["BuildError", "build_library"]

_COMMON_FLAGS = ["-std=c++17", "-O3", "-DNDEBUG", "-I."]


def build_library(*, archs: str | None = None) -> Path:
    """Returns the cached library for this Paddle, and builds it first if need be.

    `archs` is "cpu" or a list such as "80,90". The default is PADDLE_MOE_ARCHS, or else the GPUs
    that are visible.
    """
    build = _Build(archs)
    if build.library.exists():
        return build.library
    try:
        build.workspace.mkdir(parents=True, exist_ok=True)
        lock = FileLock(build.workspace / "lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            _say("waiting for another process that is building the ops")
            lock.acquire()
        try:
            if not build.library.exists():
                build.run()
        finally:
            lock.release()
    except OSError as error:
        raise BuildError(
            f"cannot build in {build.workspace}: {error}. "
            "Set PADDLE_MOE_CACHE to a writable folder."
        ) from error
    return build.library


def _say(message: str) -> None:
    print(f"paddle_moe: {message}", file=sys.stderr, flush=True)


def _cache() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "paddle_moe")
    return Path(os.environ.get("PADDLE_MOE_CACHE") or default).expanduser().absolute()


class _Build:
    """Kernels do not depend on Paddle, so all builds with one toolchain share a workspace."""

    def __init__(self, archs: str | None = None) -> None:
        self.toolchain = Toolchain.find(architectures(archs))
        self.sources = read_sources()
        self.stamp = Stamp.of(self.sources, self.toolchain.architectures)
        self.extra_flags = shlex.split(os.environ.get("PADDLE_MOE_NVCC_FLAGS", ""))
        self.target = "-".join(f"sm_{each}" for each in self.toolchain.architectures) or "cpu"
        self.workspace = _cache() / f"{self.target}-{digest(self.toolchain, self.extra_flags)}"
        self.library = self.workspace / f"paddle_moe_ops-{digest(self.stamp)}.so"

    def run(self) -> None:
        started = time.monotonic()
        _say(f"building the ops for {self.target}, once, in {self.workspace}")
        # Sources are copied only where they differ, so that Ninja can trust their times.
        for name, contents in self.sources.items():
            self._write(name, contents)
        objects = self._compile_kernels()
        _say("compiling the Paddle bindings and linking")
        self._link(objects)
        _say(f"built in {time.monotonic() - started:.0f} s")

    def _write(self, name: str, contents: bytes) -> None:
        path = self.workspace / name
        if not path.exists() or path.read_bytes() != contents:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)

    def _command(self, source: str) -> list[str] | None:
        """How to compile a kernel source, or None if this build leaves it out."""
        cxx, cuda, archs = self.toolchain.cxx, self.toolchain.cuda, self.toolchain.architectures
        if source.endswith(".cc"):
            return [*cxx.command, *_COMMON_FLAGS, "-fPIC", "-fopenmp", "-fvisibility=hidden"]
        hopper_only = "/sm90/" in source
        if not source.endswith(".cu") or cuda is None or (hopper_only and "90a" not in archs):
            return None
        return [
            *cuda.nvcc.command,
            *_COMMON_FLAGS,
            *(
                f"-gencode=arch=compute_{a},code=sm_{a}"
                for a in (["90a"] if hopper_only else archs)
            ),
            *(["-DPADDLE_MOE_WITH_SM90"] if "90a" in archs else []),
            *([f"-I{find_cutlass()}"] if hopper_only else []),
            f"-ccbin={cxx.command[-1]}",
            "--expt-relaxed-constexpr",
            "-Xcompiler=-fPIC,-fvisibility=hidden",
            "-Xptxas=-v",
            *self.extra_flags,
        ]

    def _compile_kernels(self) -> list[str]:
        lines = [
            "rule compile",
            # The log keeps ptxas's report of registers and spills.
            "  command = $compiler -MD -MF $out.d -c $in -o $out 2>$out.log || ! cat $out.log",
            "  depfile = $out.d",
            "  deps = gcc",
            "  description = $in",
        ]
        objects = []
        for source in self.sources:
            if source.startswith("kernels/") and (command := self._command(source)):
                objects.append(f"objects/{source}.o")
                lines.append(f"build {objects[-1]}: compile {source}")
                lines.append(f"  compiler = {shlex.join(command).replace('$', '$$')}")
        self._write("build.ninja", "\n".join([*lines, ""]).encode())
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        self._run([find_ninja(), "-j", jobs], "compiling the kernels")
        return objects

    def _link(self, objects: list[str]) -> None:
        # One translation unit: parsing Paddle's headers is most of each op's compile time.
        ops = [name for name in self.sources if re.fullmatch(r"ops/\w+\.cc", name)]
        unit = "".join(f'#include "{name}"\n' for name in ops) + self.stamp.as_cxx()
        self._write("bindings.cc", unit.encode())
        cuda = self.toolchain.cuda
        defines = ["-DPADDLE_MOE_WITH_CUDA"] if cuda else []
        extension = {
            "sources": ["bindings.cc", *(["ops/support/stream.cc"] if cuda else [])],
            "include_dirs": [str(self.workspace), *(cuda.include_dirs if cuda else ())],
            "library_dirs": cuda.library_dirs if cuda else [],
            "extra_objects": objects,
            "extra_compile_args": ["-std=c++17", "-O2", "-g0", *defines],
            # Our own CUDA runtime, linked in, need not match the one Paddle was built with.
            "extra_link_args": ["-fopenmp", *(["-lcudart_static", "-ldl", "-lrt"] if cuda else [])],
        }
        shutil.rmtree(self.workspace / "out", ignore_errors=True)
        script = Path(__file__).with_name("_link.py")
        self._run([sys.executable, str(script), json.dumps(extension)], "building the bindings")
        (self.workspace / "out" / "paddle_moe_ops.so").replace(self.library)

    def _run(self, command: list[str], step: str) -> None:
        cxx = shlex.join(self.toolchain.cxx.command)
        output = []
        with subprocess.Popen(
            command,
            cwd=self.workspace,
            env={**os.environ, "NINJA_STATUS": "[%f/%t] ", "CC": cxx, "CXX": cxx},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            for line in process.stdout or ():
                output.append(line)
                if re.match(r"\[\d+/\d+\] ", line):
                    _say(line.rstrip())
        if process.returncode != 0:
            log = self.workspace / "failure.log"
            log.write_text("".join(output))
            errors = [line for line in output if "error" in line.lower()] or output[-10:]
            raise BuildError(
                f"{step} failed:\n{''.join(errors[:10])}The whole output is in {log}. "
                "`paddle-moe info` shows the compilers in use; CXX and CUDA_HOME choose others."
            )
