"""Counts a forward pass's load once, even if `recompute` runs that pass twice."""

from __future__ import annotations

import inspect

import paddle
from paddle import Tensor

from .. import ops
from ..ops._call import untraced

_BACKWARD_ENTRIES = frozenset(
    id(inspect.unwrap(function).__code__)
    for function in (Tensor.backward, paddle.autograd.backward, paddle.grad)
)


@untraced
def count_once(load: Tensor, expert_ids: Tensor) -> Tensor:
    if paddle.in_dynamic_mode() and _inside_backward():
        return load
    return ops.count_load_(load, expert_ids)


def _inside_backward() -> bool:
    """Every kind of recomputation repeats the forward pass from within a backward pass.

    Paddle runs that on the caller's thread, so the stack tells. Gradient mode does not: it is on in
    both passes of the non-reentrant kind.
    """
    frame = inspect.currentframe()
    while frame is not None and id(frame.f_code) not in _BACKWARD_ENTRIES:
        frame = frame.f_back
    return frame is not None
