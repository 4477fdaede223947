"""Builds the op library ahead of time, for machines with no compiler.

    python setup_ops.py --archs 90 --output build/paddle_moe_ops.so

On the target machine, which needs the same Paddle, set PADDLE_MOE_LIBRARY to that file.
An installed paddle_moe has the same command, as `paddle-moe build`.
"""

import argparse
import sys

from paddle_moe import BuildError
from paddle_moe.build import _command


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    _command.add_arguments(parser)
    try:
        _command.run(parser.parse_args())
    except (BuildError, OSError) as error:
        sys.exit(f"setup_ops.py: {error}")


if __name__ == "__main__":
    main()
