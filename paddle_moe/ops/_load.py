"""Each expert's load, and balancing it without a loss. These ops work in place."""

from __future__ import annotations

from paddle import Tensor

from .._paddle.tracing import untraced
from ._call import call_op
from ._options import _finite_float


@untraced
def count_load_(load: Tensor, expert_ids: Tensor) -> Tensor:
    """Adds to load, int64 [E], each expert's number of entries in expert_ids [..., K].

    An id outside [0, E), such as padding's, is not counted. Returns `load`.
    """
    return call_op("count_load", [load, expert_ids], [])[0]


@untraced
def balance_bias_(selection_bias: Tensor, load: Tensor, rate: float) -> Tensor:
    """Adds rate · sign(mean load − load) to selection_bias, float32 [E], and zeroes `load`.

    Returns `selection_bias`.
    """
    return call_op("balance_bias", [selection_bias, load], [], [check_rate(rate)])[0]


def check_rate(rate: float) -> float:
    """0 is allowed: schedules end on it."""
    if _finite_float("rate", rate) < 0:
        raise ValueError(f"rate must not be negative, got {rate}")
    return float(rate)
