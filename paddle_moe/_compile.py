"""Ninja compiles the kernels, then cpp_extension binds and links them."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from ._integrity import append_checksum, is_whole
from ._stamp import Stamp
from ._steps import run_step, say
from ._toolchain import Toolchain, find_cutlass, find_ninja, job_count

_COMMON_FLAGS = ["-std=c++17", "-O3", "-DNDEBUG", "-I."]


@dataclass(frozen=True)
class Compilation:
    """One run in a locked workspace. It trusts nothing that an interrupted run may have left."""

    toolchain: Toolchain
    sources: dict[str, bytes]
    stamp: Stamp
    workspace: Path
    lock: int

    def run(self, library: Path) -> None:
        # Sources are copied only where they differ, so that Ninja can trust their times.
        for name, contents in self.sources.items():
            self._write(name, contents)
        objects = self._compile_kernels()
        say("compiling the Paddle bindings and linking")
        linked = self._link(objects)
        append_checksum(linked)
        linked.replace(library)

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
            if path.exists() and not is_whole(path.read_bytes()):
                path.unlink()
        self._run([find_ninja(), "-j", str(job_count())], "compiling the kernels")
        return objects

    def _link(self, objects: list[str]) -> Path:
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
        arguments = [json.dumps(extension), *map(os.path.abspath, sys.path)]
        self._run([sys.executable, str(script), *arguments], "building the bindings")
        return self.workspace / "out" / "paddle_moe_ops.so"

    def _run(self, command: list[str], step: str) -> None:
        cxx = shlex.join(self.toolchain.cxx.command)
        # Paddle's check can only warn, and it crashes on an image that has no `which`.
        variables = {"CC": cxx, "CXX": cxx, "PADDLE_SKIP_CHECK_ABI": "1"}
        run_step(step, command, workspace=self.workspace, lock=self.lock, variables=variables)
