"""Loads the peers: those that the user names, and those that benchmarks/peers.py lists."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .. import _gpu
from .._formats import FORMATS
from ..build._stamp import SOURCES
from .cases import Calls, Check, Trial
from .report import reason

Configurations = Calls | dict[str, Calls]  # one way to make the calls, or several by their labels

NOT_INSTALLED = (
    "The built-in peers are left out: a wheel does not hold their adapters. They are in "
    "benchmarks/peers.py, in the repository and in the source distribution. Give that file with "
    "--adapters FILE, or hide this note with --no-peers."
)


def peers_format(format: str | None) -> str | None:
    """A format that only stores bfloat16 weights more tightly has the peers of such weights."""
    return None if format and FORMATS[format].is_for_bfloat16 else format


class Skipped(Exception):
    """An adapter raises this, with the reason, for a case that its peer cannot take."""


class Peer(NamedTuple):
    """An entry of PEERS in an adapters file.

    `adapter` is MODULE:FUNCTION, where MODULE may lie beside that file. It is imported for the
    first case that needs it. FUNCTION takes a trial's operands and returns `Configurations`.
    """

    name: str
    adapter: str
    ops: Collection[str]
    formats: Collection[str | None] = (None,)
    on_gpu: bool = True


class Entrant(NamedTuple):
    name: str
    adapter: Callable[[], Configurations]
    check: Check | None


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


class Adapters:
    """A file that defines PEERS, a list of `Peer`, or else `find_peers(op, **operands)`.

    That function is asked only about unquantised cases. By each peer's name, it gives a function
    that makes the peer's calls. Their results are not checked.
    """

    def __init__(self, file: Path, chosen: Sequence[str] | None = None) -> None:
        module = _run_file(file)
        self._folder, self._chosen = str(file.resolve().parent), chosen
        self._find_peers = getattr(module, "find_peers", None)
        self.peers: list[Peer] = [] if self._find_peers else module.PEERS
        self._imported: dict[str, Callable[..., Configurations] | str] = {}

    def check_choice(self, ops: Sequence[str], formats: Sequence[str | None]) -> None:
        """Refuses a chosen peer that no case would time."""
        if self._find_peers:
            return
        cases = [(op, peers_format(format)) for op in ops for format in formats]
        names = dict.fromkeys(peer.name for case in cases for peer in self._suited(*case))
        for name in self._chosen or []:
            if name not in names:
                raise ValueError(
                    f"--only-peers: {name!r} is not a peer of these ops and formats on this "
                    f"device, whose peers are: {', '.join(names) or 'none'}"
                )

    def entrants(self, op: str, format: str | None, trial: Trial) -> Iterator[Entrant]:
        if self._find_peers and not format:
            found = self._find_peers(op, **trial.operands())
            yield from (Entrant(n, each, None) for n, each in found.items() if self._is_chosen(n))
        for peer in self._suited(op, format):
            if self._is_chosen(peer.name):
                yield Entrant(peer.name, partial(self._adapt, peer, trial), trial.check)

    def _is_chosen(self, name: str) -> bool:
        return self._chosen is None or name in self._chosen

    def _suited(self, op: str, format: str | None) -> list[Peer]:
        here = [peer for peer in self.peers if peer.on_gpu == _gpu.is_default_device()]
        return [peer for peer in here if op in peer.ops and format in peer.formats]

    def _adapt(self, peer: Peer, trial: Trial) -> Configurations:
        if peer.adapter not in self._imported:
            self._imported[peer.adapter] = self._import(peer.adapter)
        if isinstance(found := self._imported[peer.adapter], str):
            raise Skipped(found)
        return found(**trial.operands())

    def _import(self, adapter: str) -> Callable[..., Configurations] | str:
        """The function, or why it cannot be had. A package with native code may raise anything."""
        module, _, name = adapter.partition(":")
        sys.path.append(self._folder)
        try:
            return getattr(importlib.import_module(module), name)
        except Exception as error:
            return f"it cannot be imported ({reason(error)})"
        finally:
            sys.path.remove(self._folder)


def _run_file(file: Path) -> Any:
    spec = importlib.util.spec_from_file_location("paddle_moe_peers", file)
    if spec is None or spec.loader is None or not file.is_file():
        raise ValueError(
            f"--adapters must be a Python file such as benchmarks/peers.py, got {file}"
        )
    module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (AttributeError, ImportError, SyntaxError) as error:
        raise ValueError(f"cannot use the adapters in {file}: {error}") from None
    if not hasattr(module, "PEERS") and not hasattr(module, "find_peers"):
        raise ValueError(f"cannot use the adapters in {file}: it has neither PEERS nor find_peers")
    return module
