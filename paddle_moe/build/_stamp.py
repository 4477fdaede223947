"""The stamp, which records inside a library what it was built from.

It is read before the library is loaded, because a library that does not match would abort the
process or fail with an unreadable error.
"""

from __future__ import annotations

import hashlib
import json
import platform
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import paddle

from ._architectures import Coverage, coverage
from ._errors import BuildError
from ._integrity import ELF_MAGIC, is_whole

_PACKAGE = Path(__file__).parents[1]
# The sources are inside the package in a wheel, and beside it in a checkout.
SOURCES = _PACKAGE / "_csrc" if (_PACKAGE / "_csrc").is_dir() else _PACKAGE.parent / "custom_ops"
_MARKER = "paddle_moe stamp: "
_REBUILD = "Rebuild it with `paddle-moe build --output FILE`, or unset PADDLE_MOE_LIBRARY."


def read_sources() -> dict[str, bytes]:
    """Contents by relative path."""
    files = (path for path in SOURCES.rglob("*") if path.suffix in {".h", ".cc", ".cuh", ".cu"})
    return {path.relative_to(SOURCES).as_posix(): path.read_bytes() for path in sorted(files)}


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def paddle_build() -> str:
    device = f"CUDA {paddle.version.cuda()}" if paddle.is_compiled_with_cuda() else "CPU"
    commit = paddle.version.commit[:8]
    return f"{paddle.__version__} ({device}, {platform.machine()}, commit {commit})"


@dataclass(frozen=True)
class Stamp:
    paddle: str
    sources: str
    architectures: list[str]
    nvcc_flags: list[str]
    # The build fills these in. A library's name is a hash of the repr, so they stay out of it.
    toolkit: str = field(default="", repr=False)
    slow_sources: list[str] = field(default_factory=list, repr=False)

    @staticmethod
    def of(
        sources: dict[str, bytes], architectures: Sequence[str], nvcc_flags: Sequence[str]
    ) -> Stamp:
        flags = list(nvcc_flags) if architectures else []
        return Stamp(paddle_build(), digest(sources), list(architectures), flags)

    @property
    def target(self) -> str:
        return "-".join(f"sm_{each}" for each in self.architectures) or "cpu"

    def as_cxx(self) -> str:
        text = _MARKER + json.dumps(asdict(self))
        return f'extern "C" const char paddle_moe_stamp[] = R"stamp({text})stamp";\n'

    def objection_to(self, library: Path, least: Coverage = Coverage.NATIVE) -> str | None:
        """Why the library cannot serve for one with this stamp, or None if it can."""
        try:
            found = _read_stamp(library, self.sources)
        except BuildError as error:
            return str(error)
        for card in self.architectures:
            if coverage(found.architectures, card) < least:
                return f"{library} has no code for sm_{card}"
        if self.architectures and found.nvcc_flags != self.nvcc_flags:
            return f"{library} was built with other PADDLE_MOE_NVCC_FLAGS"
        return None


def check_library(library: Path) -> Stamp:
    """Returns the library's stamp if it is whole, and fits this Paddle and this paddle_moe."""
    try:
        return _read_stamp(library, digest(read_sources()))
    except BuildError as error:
        raise BuildError(f"{error}. {_REBUILD}") from None


def is_op_library(file: Path) -> bool:
    """Whether the file is an op library of any version, even a truncated one."""
    contents = file.read_bytes()
    return _is_remnant(contents) or (
        contents.startswith(ELF_MAGIC) and _MARKER.encode() in contents
    )


def _is_remnant(contents: bytes) -> bool:
    return ELF_MAGIC.startswith(contents[:4]) and not is_whole(contents)


def _read_stamp(library: Path, sources: str) -> Stamp:
    try:
        contents = library.read_bytes()
    except OSError as error:
        raise BuildError(f"cannot read the op library {library}: {error.strerror}") from None
    damaged = BuildError(f"{library} is truncated or damaged")
    found = re.search(_MARKER.encode() + rb"(\{.*?\})\0", contents)
    if found is None:
        foreign = BuildError(f"{library} is not a paddle_moe op library")
        raise damaged if _is_remnant(contents) else foreign
    try:
        fields = json.loads(found[1])
        its_paddle, its_sources = fields["paddle"], fields["sources"]
    except (KeyError, ValueError):
        raise damaged from None
    if its_paddle != paddle_build():
        raise BuildError(
            f"{library} was built for Paddle {its_paddle}, but this is Paddle {paddle_build()}"
        )
    if its_sources != sources:
        raise BuildError(f"{library} was built from another version of paddle_moe")
    if not is_whole(contents):
        raise damaged
    return Stamp(**fields)
