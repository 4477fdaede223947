"""Loads the peers: those that the user names, and the adapters in benchmarks/peers.py."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ..build._stamp import SOURCES
from .cases import Calls

# Takes an --op and its trial's operands, and gives a function that makes each peer's calls.
FindPeers = Callable[..., dict[str, Callable[[], Calls]]]

NOT_INSTALLED = (
    "The built-in peers are left out: a wheel does not hold their adapters. They are in "
    "benchmarks/peers.py, in the repository and in the source distribution. Give that file with "
    "--adapters FILE, or hide this note with --no-peers."
)


class Outside(NamedTuple):
    """A peer of "experts" that the user names.

    `function(x, routings, w_in, w_out, format)` gets Paddle tensors: a list of (weights, expert
    ids), or of (logits, K) in "route-experts", and the matrices unquantised. It yields a list of
    calls, one for each routing, for each of its configurations, and nothing if it lacks the format.
    On a GPU the calls are captured in a CUDA graph by torch. Their results are not checked.
    """

    name: str
    function: Callable[..., Iterable[Calls]]


def import_outside(text: str) -> Outside:
    module, _, name = text.partition(":")
    if not name.isidentifier() or not all(part.isidentifier() for part in module.split(".")):
        raise ValueError(f"--peer must be MODULE:FUNCTION, got {text!r}")
    try:
        function = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"--peer {text}: {error}") from None
    if not callable(function):
        raise ValueError(f"--peer {text} must be a function, got {type(function).__name__}")
    return Outside(text, function)


def adapters_in_checkout() -> Path | None:
    """A wheel keeps the native sources inside the package, so it has no such file beside them."""
    file = SOURCES.parent / "benchmarks" / "peers.py"
    return file if file.is_file() else None


def import_adapters(file: Path) -> FindPeers:
    spec = importlib.util.spec_from_file_location("paddle_moe_peers", file)
    if spec is None or spec.loader is None or not file.is_file():
        raise ValueError(
            f"--adapters must be a Python file such as benchmarks/peers.py, got {file}"
        )
    module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        return module.find_peers
    except (AttributeError, ImportError, SyntaxError) as error:
        raise ValueError(f"cannot use the adapters in {file}: {error}") from None
