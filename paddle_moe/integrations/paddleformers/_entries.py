"""State dict entries as the unmodified model has them. A write to one reaches our stack."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import paddle
from paddle import Tensor

from ..._paddle.stack import callers
from ..._paddle.tensors import over_storage, shares_memory
from ._layout import Piece, copy_marks


class Entries:
    """Makes one layer's entries: views where a piece is contiguous, and otherwise copies.

    A strided view would save memory, but safetensors writes its bytes as if it were contiguous.
    """

    def __init__(self) -> None:
        self._copies: list[_Copy] = []

    def __reduce__(self) -> tuple[type[Entries], tuple[()]]:
        """A copied layer has handed out nothing."""
        return Entries, ()

    def new(self, piece: Piece, stack: Tensor, only_to_load: bool) -> Tensor:
        if piece.is_whole_parameter:
            return stack
        entry = piece.region(stack) if only_to_load else piece.read(stack)
        twin = entry.detach()  # the same memory; holding `entry` would keep it alive
        if not only_to_load and not (entry.is_contiguous() and shares_memory(entry, stack)):
            entry = _on_host(entry)
            twin = entry.detach()
            self._watch(entry, _Copy(piece, stack, twin))
        writer = _Writer(piece, stack, twin)
        entry.set_value = writer.set_value
        entry.copy_ = writer.copy_
        entry.value = writer.value
        entry.name, entry.stop_gradient = piece.name, stack.stop_gradient
        copy_marks(stack, entry)  # The trainer reads them here to decide which rank saves an entry.
        return entry

    def settle(self) -> None:
        """Takes over whatever was written in place to the copies that are still held."""
        for copy in tuple(self._copies):
            copy.settle()

    def _watch(self, entry: Tensor, copy: _Copy) -> None:
        self._copies.append(copy)
        weakref.finalize(entry, self._release, copy).atexit = False

    def _release(self, copy: _Copy) -> None:
        self._copies.remove(copy)
        copy.settle()


class _Copy:
    """`paddle.distributed.load_state_dict` assigns to entries in place, and tells no layer."""

    def __init__(self, piece: Piece, stack: Tensor, twin: Tensor) -> None:
        self._write = functools.partial(piece.write, stack)
        self._twin, self._version = twin, twin.inplace_version

    def settle(self) -> None:
        if self._twin.inplace_version != self._version:
            self._version = self._twin.inplace_version
            self._write(self._twin)


class _Writer:
    """Replaces the methods of an entry that would change it and leave the stack as it was."""

    def __init__(self, piece: Piece, stack: Tensor, twin: Tensor) -> None:
        self._piece, self._stack, self._twin = piece, stack, twin

    def set_value(self, value: Any) -> None:
        if not isinstance(value, Tensor):
            value = paddle.to_tensor(value, place=self._stack.place)
        if (value.dtype, value.shape) != (self._stack.dtype, self._twin.shape):
            raise ValueError(
                f"experts.{self._piece.key} must be {self._stack.dtype} of shape "
                f"{list(self._twin.shape)}, got {value.dtype} of shape {list(value.shape)}"
            )
        self._piece.write(self._stack, value)
        if not shares_memory(self._twin, self._stack):
            self._twin.copy_(value.detach(), True)

    def copy_(self, value: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
        self.set_value(value)
        return self._twin

    def value(self) -> Any:
        """PaddleFormers loads large models by swapping the memory under each entry."""
        swaps = next(callers()).function == "faster_set_state_dict"
        return _Storage(self) if swaps else self._twin


class _Storage:
    """What `faster_set_state_dict` uses of `entry.value().get_tensor()`."""

    def __init__(self, writer: _Writer) -> None:
        self._writer = writer

    def get_tensor(self) -> _Storage:
        return self

    def _clear(self) -> None:
        """The stack keeps its memory, to be written next."""

    def _share_data_with(self, storage: Any) -> None:
        self._writer.set_value(over_storage(storage))


def _on_host(tensor: Tensor) -> Tensor:
    """So that saving a model does not need its device memory twice."""
    return tensor.contiguous().cpu()
