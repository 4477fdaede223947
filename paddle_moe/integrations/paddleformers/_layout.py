"""Where each of the unmodified model's tensors lies in our stacked parameters."""

from __future__ import annotations

from typing import Literal, NamedTuple

import paddle
from paddle import Tensor

from ..._paddle.tensors import moved
from ..._paddle.training import without_amp

# "interleaved" is gpt-oss's order, in which gate and up columns alternate.
Columns = Literal["all", "gate", "up", "interleaved"]


class Piece(NamedTuple):
    key: str  # in the unmodified experts' state dict
    name: str  # the unmodified tensor's own
    parameter: str  # ours
    expert: int | None  # None for the whole stack
    columns: Columns

    @property
    def is_whole_parameter(self) -> bool:
        return self.expert is None and self.columns == "all"

    def region(self, stack: Tensor) -> Tensor:
        """A view of the memory that holds the piece, in our order."""
        view = stack.detach() if self.expert is None else stack.detach()[self.expert]
        half = view.shape[-1] // 2
        if self.columns == "gate":
            return view[..., :half]
        return view[..., half:] if self.columns == "up" else view

    def read(self, stack: Tensor) -> Tensor:
        with without_amp():
            view = self.region(stack)
            return _regrouped(view, [2, -1]) if self.columns == "interleaved" else view

    def write(self, stack: Tensor, value: Tensor) -> None:
        value = moved(value.detach(), stack.place)
        with paddle.no_grad(), without_amp():
            if self.columns == "interleaved":
                value = _regrouped(value, [-1, 2])
            paddle.assign(value, self.region(stack))


def _regrouped(tensor: Tensor, grid: list[int]) -> Tensor:
    """A copy whose columns, laid out row by row in `grid`, are read column by column."""
    *leading, _ = shape = tensor.shape
    order = [*range(len(leading)), len(leading) + 1, len(leading)]
    return tensor.reshape([*leading, *grid]).transpose(order).contiguous().reshape(shape)
