"""Ninja compiles the kernels, then cpp_extension binds and links them."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from ._architectures import HOPPER, portable_targets, sm80_architectures, sm80_targets
from ._integrity import append_checksum, is_whole
from ._permissions import FOLDER_MODE, write_file
from ._stamp import Stamp
from ._steps import run_step, say
from ._toolchain import Toolchain, find_cutlass, find_ninja, job_count

_COMMON_FLAGS = ["-std=c++17", "-O3", "-DNDEBUG", "-I."]
# ptxas reports a serialised wgmma (C75xx) only as information.
_SLOW_CODE = re.compile(rb"C75\d\d|[1-9]\d* bytes spill")
_IN_BINDINGS = re.compile(r"ops/\w+\.cc|binding/direct_call\.cc")


def _is_hopper_only(source: str) -> bool:
    return "/sm90/" in source


def _log_of(object_file: Path) -> Path:
    return Path(f"{object_file}.log")


@dataclass(frozen=True)
class Compilation:
    """One run in a locked workspace. It trusts nothing that an interrupted run may have left."""

    toolchain: Toolchain
    sources: dict[str, bytes]
    stamp: Stamp
    workspace: Path
    lock: int

    def run(self, library: Path) -> Stamp:
        """Returns the stamp that the library carries."""
        # Sources are copied only where they differ, so that Ninja can trust their times.
        for name, contents in self.sources.items():
            self._write(name, contents)
        objects = self._compile_kernels()
        stamp = replace(self.stamp, slow_sources=self._slow_sources())
        say("compiling the Paddle bindings and linking")
        linked = self._link(objects, stamp)
        append_checksum(linked)
        linked.chmod(linked.stat().st_mode & FOLDER_MODE)  # A default ACL overrides the umask.
        linked.replace(library)
        return stamp

    def _slow_sources(self) -> list[str]:
        """The compiled Hopper sources in which ptxas spilled registers or serialised wgmma."""
        return [
            source
            for source in filter(_is_hopper_only, self.sources)
            if self._command(source)
            and _SLOW_CODE.search(_log_of(self.workspace / f"objects/{source}.o").read_bytes())
        ]

    def _write(self, name: str, contents: bytes) -> None:
        path = self.workspace / name
        if not path.exists() or path.read_bytes() != contents:
            write_file(path, contents)

    def _defines(self) -> list[str]:
        """Tells every source which back ends the build has: see kernels/common/backend.h."""
        cuda, archs = self.toolchain.cuda, self.toolchain.architectures
        built = {"CUDA": cuda, "SM80": sm80_architectures(archs), "SM90": HOPPER in archs}
        return [f"-DPADDLE_MOE_WITH_{name}" for name, is_built in built.items() if is_built]

    def _targets(self, source: str) -> list[str]:
        """A back end's folders are compiled only for the cards that can use it."""
        archs = self.toolchain.architectures
        if _is_hopper_only(source):
            return [f"-gencode=arch=compute_{HOPPER},code=sm_{HOPPER}"] if HOPPER in archs else []
        return sm80_targets(archs) if "/sm80/" in source else portable_targets(archs)

    def _command(self, source: str) -> list[str] | None:
        """How to compile a kernel source, or None if this build leaves it out."""
        cxx, cuda = self.toolchain.cxx, self.toolchain.cuda
        if source.endswith(".cc"):
            flags = [*_COMMON_FLAGS, *self._defines(), "-fPIC", "-fopenmp", "-fvisibility=hidden"]
            return [*cxx.command, *flags]
        if not source.endswith(".cu") or cuda is None or not (targets := self._targets(source)):
            return None
        return [
            *cuda.nvcc.command,
            *_COMMON_FLAGS,
            *targets,
            *self._defines(),
            *([f"-I{find_cutlass()}"] if _is_hopper_only(source) else []),
            f"-ccbin={cxx.command[-1]}",
            "--expt-relaxed-constexpr",
            "-Xcompiler=-fPIC,-fvisibility=hidden",
            "-Xptxas=-v",
            *self.stamp.nvcc_flags,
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
        # Ninja goes by times, which a crash of the machine keeps even if it loses the contents.
        for path in (self.workspace / name for name in objects):
            if path.exists() and not (is_whole(path.read_bytes()) and _log_of(path).exists()):
                path.unlink()
        self._run([find_ninja(), "-j", str(job_count())], "compiling the kernels")
        return objects

    def _link(self, objects: list[str], stamp: Stamp) -> Path:
        # One translation unit: parsing Paddle's headers is most of each op's compile time.
        ops = [name for name in self.sources if _IN_BINDINGS.fullmatch(name)]
        unit = "".join(f'#include "{name}"\n' for name in ops) + stamp.as_cxx()
        self._write("bindings.cc", unit.encode())
        cuda = self.toolchain.cuda
        extension = {
            "sources": ["bindings.cc", *(["binding/stream.cc"] if cuda else [])],
            "include_dirs": [str(self.workspace), *(cuda.include_dirs if cuda else ())],
            "library_dirs": cuda.library_dirs if cuda else [],
            "extra_objects": objects,
            "extra_compile_args": ["-std=c++17", "-O2", "-g0", *self._defines()],
            # Our own CUDA runtime, linked in, need not match the one Paddle was built with.
            "extra_link_args": ["-fopenmp", *(["-lcudart_static", "-ldl", "-lrt"] if cuda else [])],
        }
        shutil.rmtree(self.workspace / "out", ignore_errors=True)
        script = Path(__file__).with_name("_link.py")
        arguments = [json.dumps(extension), *map(os.path.abspath, sys.path)]
        self._run([sys.executable, str(script), *arguments], "building the bindings")
        return self.workspace / "out" / "paddle_moe_ops.so"

    def _run(self, command: list[str], step: str) -> None:
        cxx = shlex.join(self.toolchain.cxx.command)
        # Paddle's check can only warn, and it crashes on an image that has no `which`.
        variables = {"CC": cxx, "CXX": cxx, "PADDLE_SKIP_CHECK_ABI": "1"}
        # cpp_extension compiles no CUDA for us, and Paddle 3's fails on C++ alone if this is set.
        variables["PADDLE_CUDA_ARCH_LIST"] = ""
        run_step(step, command, workspace=self.workspace, lock=self.lock, variables=variables)
