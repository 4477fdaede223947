"""An all-to-all whose gradient takes the way back."""

from __future__ import annotations

from typing import Any

import numpy as np
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.distributed.communication.group import Group

from .._paddle.tensors import wants_gradient
from ._passes import BackwardPasses
from ._transport import all_to_all


class Exchange:
    """Rank i sends counts[i, j] rows, at least one, to rank j. Rows lie in the order of ranks.

    If it `overlaps`, the caller may launch other work after `start`, and must call `finish` before
    it reads the result.
    """

    def __init__(self, group: Group, counts: np.ndarray, overlaps: bool = False) -> None:
        self.group, self.counts, self._overlaps = group, counts, overlaps
        self._task = self._sent = None

    def start(self, rows: Tensor) -> Tensor:
        if self.group.nranks == 1:
            return rows
        if wants_gradient(rows):
            passes = BackwardPasses("an expert_group")
            return passes.guard(_Differentiable.apply(self, passes, rows))
        return self.send(rows)

    def send(self, rows: Tensor) -> Tensor:
        received, self._task = all_to_all(self.group, rows, self.counts, self._overlaps)
        self._sent = rows if self._task else None  # Its memory must not be reused before the end.
        return received

    def finish(self) -> None:
        """Makes the current stream wait, but not the host."""
        if self._task:
            self._task.wait()
        self._task = self._sent = None


class _Differentiable(PyLayer):
    @staticmethod
    def forward(context: Any, exchange: Exchange, passes: BackwardPasses, rows: Tensor) -> Tensor:
        context.passes = passes
        context.way_back = Exchange(exchange.group, exchange.counts.T)
        return exchange.send(rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        """With `create_graph`, the result still leads to the ops, which refuse a second pass."""
        context.passes.has_run = True
        return context.way_back.start(gradient)
