"""Where each of the unmodified model's tensors lies in our stacked parameters."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

import paddle
from paddle import Tensor
from paddle.nn import Layer

from ..._paddle.tensors import drop_initializer, is_filled, moved, share_memory
from ..._paddle.training import without_amp

# "interleaved" is gpt-oss's order, in which gate and up columns alternate.
Columns = Literal["all", "gate", "up", "interleaved"]
# What an optimiser reads from a parameter. A stack has one value of each.
TRAINING_ATTRIBUTES = ("stop_gradient", "optimize_attr", "regularizer", "need_clip")
# These tell the trainer which parameters differ between ranks. It scales a gradient only if it
# finds `color`, which ERNIE does not set, so a stack must have the marks of its pieces and no more.
PARALLEL_MARKS = ("is_distributed", "is_moe_param", "no_sync", "expert", "color")


class Piece(NamedTuple):
    key: str  # in the unmodified experts' state dict
    name: str  # the unmodified tensor's own
    parameter: str  # ours
    expert: int | None  # its place in this rank's stack, or None for the whole stack
    columns: Columns

    @property
    def is_whole_parameter(self) -> bool:
        return self.expert is None and self.columns == "all"

    @property
    def owner(self) -> str:
        """The key of its linear, or of its matrix if the experts are stacked."""
        return re.sub(r"\.(weight|bias)$|[._]lora_[AB]$", "", self.key)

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

    def take(self, layer: Layer, tensor: Tensor) -> None:
        """Puts `tensor` into the layer's stack, which gets its memory from its first piece."""
        if self.is_whole_parameter:
            setattr(layer, self.parameter, tensor)
            return
        stack = getattr(layer, self.parameter)
        if not is_filled(stack):
            share_memory(paddle.empty(stack.shape, stack.dtype, device=tensor.place), stack)
            drop_initializer(stack)
            for attribute in TRAINING_ATTRIBUTES:
                setattr(stack, attribute, getattr(tensor, attribute))
            copy_marks(tensor, stack)
        self.write(stack, tensor)


def copy_marks(source: Tensor, target: Tensor) -> None:
    for mark in PARALLEL_MARKS:
        if value := getattr(source, mark, None):
            setattr(target, mark, value)


def _regrouped(tensor: Tensor, grid: list[int]) -> Tensor:
    """A copy whose columns, laid out row by row in `grid`, are read column by column."""
    *leading, _ = shape = tensor.shape
    order = [*range(len(leading)), len(leading) + 1, len(leading)]
    return tensor.reshape([*leading, *grid]).transpose(order).contiguous().reshape(shape)
