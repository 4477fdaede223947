"""Facts that Paddle and PaddleFormers tell no layer, and that only the call stack shows."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import paddle

_SET_STATE_DICT = inspect.unwrap(paddle.nn.Layer.set_state_dict).__code__
_EXPORT = inspect.unwrap(paddle.jit.save).__code__
_GRAD = inspect.unwrap(paddle.grad).__code__
_BACKWARD_ENTRIES = frozenset(
    id(inspect.unwrap(function).__code__)
    for function in (paddle.Tensor.backward, paddle.autograd.backward, paddle.grad)
)


class Loading(NamedTuple):
    """The arguments of a running `set_state_dict`."""

    state: Mapping[str, Any]
    use_structured_name: bool


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


class Caller:
    """A function that is running."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame
        self.module, self.function = frame.f_globals.get("__name__", ""), frame.f_code.co_name

    @property
    def variables(self) -> Mapping[str, Any]:
        return self._frame.f_locals


def callers() -> Iterator[Caller]:
    """The callers of the function that calls this, the nearest first."""
    return map(Caller, _frames(sys._getframe(1).f_back))


def state_being_loaded() -> Loading | None:
    """Paddle shows the state dict to no sublayer, and only warns of a wrong shape.

    But it asks every sublayer for its entries before it writes any, so a sublayer that finds the
    state dict here can refuse it in time.
    """
    for frame in _frames(sys._getframe(1)):
        if frame.f_code is _SET_STATE_DICT:
            return Loading(frame.f_locals["state_dict"], frame.f_locals["use_structured_name"])
    return None


def inside_backward() -> bool:
    """True while a forward pass is recomputed, because Paddle does that on the caller's thread.

    Gradient mode cannot tell: it is on in both passes of a recomputation that is not reentrant.
    """
    return not _BACKWARD_ENTRIES.isdisjoint(
        [id(frame.f_code) for frame in _frames(sys._getframe(1))]
    )


def inside_paddle_grad() -> bool:
    """Whether `paddle.grad`, and not `backward`, started the innermost running backward pass."""
    for frame in _frames(sys._getframe(1)):
        if id(frame.f_code) in _BACKWARD_ENTRIES:
            return frame.f_code is _GRAD
    return False


def inside_export() -> bool:
    """Whether `paddle.jit.save` is tracing. Its inputs want gradients unless they say otherwise."""
    return any(frame.f_code is _EXPORT for frame in _frames(sys._getframe(1)))
