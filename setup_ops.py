"""Builds the op library ahead of time, for machines with no compiler.

    python setup_ops.py --archs 90 --output build/paddle_moe_ops.so

On the target machine, which needs the same Paddle, set PADDLE_MOE_LIBRARY to that file.
"""

import argparse
import shutil
import sys
from pathlib import Path

from paddle_moe.build import BuildError, build_library


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--archs", help="cpu, or a list such as 80,90 (default: the visible GPUs)")
    parser.add_argument("--output", type=Path, help="copy it here (default: leave it in the cache)")
    arguments = parser.parse_args()
    try:
        library = build_library(archs=arguments.archs)
        if output := arguments.output:
            output = output / "paddle_moe_ops.so" if output.is_dir() else output
            output.parent.mkdir(parents=True, exist_ok=True)
            # Renamed into place, since writing over a loaded library crashes its users.
            library = Path(shutil.copy(library, f"{output}.partial")).replace(output)
    except (BuildError, OSError) as error:
        sys.exit(f"setup_ops.py: {error}")
    print(library.absolute())


if __name__ == "__main__":
    main()
