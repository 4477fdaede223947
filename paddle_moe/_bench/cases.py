"""What is measured: a workload on a shape."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Shape(NamedTuple):
    hidden: int
    inner: int
    experts: int
    top_k: int


Calls = Sequence[Callable[[], Any]]
Check = Callable[[Any], float]  # from the result of the first call to its relative error


class Memory(NamedTuple):
    kept: int  # bytes held from forward to backward, x included
    peak: int | None  # the most that a step adds to the parameters, x and dy, if it can be known


@dataclass
class Trial:
    """One configuration, ready to time. Each call has other data, so caches do not help it."""

    calls: Calls
    error: float  # The relative error of the worst checked row in the first call.
    flops: float  # of one call
    bytes: float  # that one call must move
    copies: bool = False  # whether those bytes are written as well as read
    # For the adapters of built-in peers. It is a function, since stored weights take memory.
    operands: Callable[[], dict[str, Any]] = dict
    check: Check | None = None  # for their results
    # Each peer that the user names may give several ways to make the calls. The fastest counts.
    outside_peers: dict[str, Callable[[], Iterable[Calls]]] = field(default_factory=dict)
    memory: Memory | None = None  # of a training step
    trained_weights: int = 0  # how many of them that step gives a gradient
