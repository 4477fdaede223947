"""What pyproject.toml cannot say to every setuptools. The op library is built by setup_ops.py."""

import importlib.util
import shutil
import sys
from pathlib import Path

import setuptools
from setuptools.command.build_py import build_py

NATIVE_SOURCES = Path("custom_ops")
NATIVE_SUFFIXES = {".h", ".cc", ".cuh", ".cu"}


def check_build_tools() -> None:
    """`pip install --no-build-isolation` ignores the versions that pyproject.toml requires."""
    version = tuple(map(int, setuptools.__version__.split(".")[:2]))
    if version < (61, 2):  # Before 61, it would ignore pyproject.toml and package "UNKNOWN".
        sys.exit(
            f"paddle-moe needs setuptools 61.2 or later to be packaged, but this is "
            f"{setuptools.__version__}: pip install --upgrade pip setuptools"
        )
    makes_wheel = {"bdist_wheel", "dist_info", "editable_wheel"} & set(sys.argv)
    if makes_wheel and version < (70, 1) and not importlib.util.find_spec("wheel"):
        sys.exit(f"setuptools {setuptools.__version__} cannot make wheels alone: pip install wheel")


class BuildAfresh(build_py):
    """A source deleted since the last build would stay in build/lib, be shipped and be compiled."""

    def run(self) -> None:
        if not Path(self.build_lib, "setup.py").exists():  # never the checkout itself
            shutil.rmtree(Path(self.build_lib, "paddle_moe"), ignore_errors=True)
        super().run()


check_build_tools()
native_files = [path for path in NATIVE_SOURCES.rglob("*") if path.suffix in NATIVE_SUFFIXES]
setuptools.setup(
    # In pyproject.toml, old setuptools refuses a string here and new setuptools deprecates a table.
    license="Apache-2.0",
    packages=[
        *sorted({".".join(path.parent.parts) for path in Path("paddle_moe").rglob("*.py")}),
        "paddle_moe._csrc",
    ],
    package_dir={"paddle_moe": "paddle_moe", "paddle_moe._csrc": str(NATIVE_SOURCES)},
    package_data={
        "paddle_moe": ["py.typed"],
        "paddle_moe._csrc": sorted(str(path.relative_to(NATIVE_SOURCES)) for path in native_files),
    },
    cmdclass={"build_py": BuildAfresh},
)
