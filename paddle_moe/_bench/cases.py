"""What is measured: a workload on a shape."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..ops._arguments import MAX_CHOICES, MAX_EXPERTS, positive_int


class Shape(NamedTuple):
    hidden: int
    inner: int
    experts: int
    top_k: int


MODELS = {
    "granite-1b": Shape(1024, 512, 32, 8),
    "qwen3-30b": Shape(2048, 768, 128, 8),
    "ernie-21b": Shape(2560, 1536, 64, 6),
    "qwen3-next": Shape(2048, 512, 512, 10),
    "mixtral": Shape(4096, 14336, 8, 2),
    "deepseek-v3": Shape(7168, 2048, 256, 8),
    "fine-7b": Shape(1536, 256, 128, 8),
}


def parse_shape(text: str) -> Shape:
    """A model's name, or H,I,E,K."""
    if text.lower() in MODELS:
        return MODELS[text.lower()]
    try:
        shape = Shape(*map(int, text.lower().replace("x", ",").split(",")))
    except (TypeError, ValueError):
        raise ValueError(f"{text!r} is neither H,I,E,K nor one of {', '.join(MODELS)}") from None
    positive_int("H", shape.hidden)
    positive_int("I", shape.inner)
    positive_int("E", shape.experts, MAX_EXPERTS)
    positive_int("K", shape.top_k, min(shape.experts, MAX_CHOICES))
    return shape


Calls = Sequence[Callable[[], Any]]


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
    operands: dict[str, Any] = field(default_factory=dict)  # for the adapters of built-in peers
    # Each peer that the user names may give several ways to make the calls. The fastest counts.
    outside_peers: dict[str, Callable[[], Iterable[Calls]]] = field(default_factory=dict)
    memory: Memory | None = None  # of a training step
