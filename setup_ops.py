"""Builds the op library ahead of time, for machines with no compiler.

    python setup_ops.py --archs 90 --output build/paddle_moe_ops.so

On the target machine, which needs the same Paddle, set PADDLE_MOE_LIBRARY to that file.
An installed paddle_moe has the same command, as `paddle-moe build`.
"""

import argparse
import sys

from paddle_moe import BuildError, _build_command


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    _build_command.add_arguments(parser)
    try:
        _build_command.run(parser.parse_args())
    except (BuildError, OSError) as error:
        sys.exit(f"setup_ops.py: {error}")


if __name__ == "__main__":
    main()
