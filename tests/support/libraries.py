"""Libraries that take a moment to make, for the tests of the build."""

import subprocess

from paddle_moe.build._stamp import Stamp, digest, read_sources
from paddle_moe.build._toolchain import find_cxx

TINY_BUILD = """
import os
import paddle_moe.build as build
os.environ["BUILDER"] = str(os.getpid())
source = b'extern "C" [[gnu::visibility("default")]] int answer() { return 42; }'
build._builder.read_sources = lambda: {"kernels/cpu/answer.cc": source}
print(build.build_library(archs="cpu"))
"""


def stand_in(cache, architectures, flags=()):
    """A cached library of nothing but its stamp, since the machine may have no nvcc."""
    stamp = Stamp.of(read_sources(), architectures, flags)
    path = cache / f"{stamp.target}-0" / f"paddle_moe_ops-{digest(stamp)}.so"
    for folder in (cache, path.parent):
        folder.mkdir(0o755, exist_ok=True)
    command = [*find_cxx().command, "-shared", "-fPIC", "-xc++", "-", "-o", path]
    subprocess.run(command, input=stamp.as_cxx(), text=True, check=True, umask=0o022)
    return path
