"""What an op library was built from. It is stored in the library, and read before loading it,
because a mismatched library fails on a mangled symbol or aborts the process."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

import paddle

from ._toolchain import BuildError

_PACKAGE = Path(__file__).parent
# A wheel holds the sources inside the package; a checkout, beside it.
SOURCES = _PACKAGE / "_csrc" if (_PACKAGE / "_csrc").is_dir() else _PACKAGE.parent / "custom_ops"
_MARKER = "paddle_moe stamp: "
_REBUILD = "Rebuild it here with `python setup_ops.py`, or unset PADDLE_MOE_LIBRARY."


def read_sources() -> dict[str, bytes]:
    """Contents by relative path."""
    files = (path for path in SOURCES.rglob("*") if path.suffix in {".h", ".cc", ".cuh", ".cu"})
    return {path.relative_to(SOURCES).as_posix(): path.read_bytes() for path in sorted(files)}


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def paddle_build() -> str:
    device = f"CUDA {paddle.version.cuda()}" if paddle.is_compiled_with_cuda() else "CPU"
    return f"{paddle.__version__} ({device}, commit {paddle.version.commit[:8]})"


@dataclass(frozen=True)
class Stamp:
    paddle: str
    sources: str
    architectures: list[str]

    @staticmethod
    def of(sources: dict[str, bytes], architectures: tuple[str, ...]) -> Stamp:
        return Stamp(paddle_build(), digest(sources), list(architectures))

    def as_cxx(self) -> str:
        text = _MARKER + json.dumps(asdict(self))
        return f'extern "C" const char paddle_moe_stamp[] = R"stamp({text})stamp";\n'


def check_library(library: Path) -> Stamp:
    """Returns the library's stamp if it fits this Paddle and this paddle_moe."""
    try:
        found = re.search(_MARKER.encode() + rb"(\{.*?\})\0", library.read_bytes())
    except OSError as error:
        raise BuildError(
            f"cannot read the op library {library}: {error.strerror}. {_REBUILD}"
        ) from None
    if found is None:
        raise BuildError(f"{library} is not a paddle_moe op library. {_REBUILD}")
    fields = json.loads(found[1])
    if fields["paddle"] != paddle_build():
        raise BuildError(
            f"{library} was built for Paddle {fields['paddle']}, but this is Paddle "
            f"{paddle_build()}. {_REBUILD}"
        )
    if fields["sources"] != digest(read_sources()):
        raise BuildError(f"{library} was built from another version of paddle_moe. {_REBUILD}")
    return Stamp(**fields)
