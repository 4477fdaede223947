"""The `paddle-moe build` command, which setup_ops.py also runs."""

from __future__ import annotations

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from ._builder import build_library
from ._errors import BuildError
from ._stamp import is_op_library


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--archs", help="cpu, or a list such as 80,90 (default: the visible GPUs)")
    parser.add_argument(
        "--output", help="copy it to this file or folder (default: leave it in the cache)"
    )


def run(arguments: argparse.Namespace) -> None:
    """Prints the library's path, and nothing else, on standard output."""
    output = _output_file(arguments.output) if arguments.output else None
    library = build_library(archs=arguments.archs)
    if output:
        _copy(library, output)
    print(output or library)


def _output_file(setting: str) -> Path:
    output = Path(setting).absolute()
    if setting.endswith(os.sep) or output.is_dir():
        output /= "paddle_moe_ops.so"
    if output.exists() and not (output.is_file() and is_op_library(output)):
        raise BuildError(
            f"{output} exists and is not a paddle_moe op library: delete it or choose another "
            "--output"
        )
    return output


def _copy(library: Path, output: Path) -> None:
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        # The copy is renamed into place, since writing over a loaded library crashes its users.
        with tempfile.TemporaryDirectory(dir=output.parent) as folder:
            Path(shutil.copy(library, folder)).replace(output)
    except OSError as error:
        raise BuildError(
            f"cannot write {output}: {error.strerror}. Choose another --output; the library is "
            f"kept in {library}."
        ) from error
