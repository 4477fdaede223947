"""The `paddle-moe` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from . import __version__
from ._bench import command as bench
from .build import _command as build
from .build import _info as info


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("paddle-moe", description="Mixture-of-Experts for Paddle")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the set-up, and what to do about any problem")
    build.add_arguments(
        commands.add_parser("build", help="build the op library now, and print its path")
    )
    bench.add_arguments(commands.add_parser("bench", help="check and time a model's MoE layer"))
    arguments = parser.parse_args(argv)
    try:
        if arguments.command == "info":
            return 0 if info.run() else 1
        (build if arguments.command == "build" else bench).run(arguments)
    except (OSError, RuntimeError, ValueError) as error:
        print(f"paddle-moe: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    else:
        return 0
    return 1
