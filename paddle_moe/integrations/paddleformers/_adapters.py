"""PaddleFormers' LoRA adapters as stacks that our kernels read."""

from __future__ import annotations

from typing import Any, NoReturn

import paddle
from paddle import Tensor
from paddle.nn import Layer

from ... import ops
from ..._paddle.training import without_amp
from ...layers import Experts
from ...layers._amp import auto_cast
from ...layers._lora import _add_product
from ._entries import Entries
from ._layout import Piece
from ._unmodified_adapters import UnmodifiedAdapters


class WithAdapters(Experts):
    """`LoRAModel` calls `merge` and `unmerge`, and assigns `disable_lora`, as on its own layers."""

    _pieces: tuple[Piece, ...]
    _entries: Entries
    _adapter_pieces: tuple[Piece, ...] = ()
    merged = disable_lora = False

    def _is_listed(self) -> bool:
        """Whether the unmodified experts were a list of MLPs, and not stacks."""
        return self._pieces[0].expert is not None

    def _all_pieces(self) -> list[Piece]:
        """In the order of the unmodified state dict, where an adapter follows its matrix."""
        pieces = [*self._pieces, *self._adapter_pieces]
        places = {piece.owner: place for place, piece in enumerate(self._pieces)}
        return (
            sorted(pieces, key=lambda each: places[each.owner]) if self._adapter_pieces else pieces
        )

    def _take_adapters(self, original: Layer, adapters: UnmodifiedAdapters) -> None:
        self._drop_adapters()
        tensors = dict(original.named_parameters())
        for piece in adapters.pieces:
            tensor = tensors[piece.key]
            if piece.expert == 0:
                with paddle.LazyGuard():
                    shape = [self.num_experts, *tensor.shape]
                    setattr(self, piece.parameter, self.create_parameter(shape, dtype=tensor.dtype))
            piece.take(self, tensor)
        self._adapter_pieces, self.scaling, self.merged, self.disable_lora = adapters

    def _drop_adapters(self) -> None:
        for name in {piece.parameter for piece in self._adapter_pieces}:
            delattr(self, name)
        self._adapter_pieces, self.merged, self.disable_lora = (), False, False

    def _pair(self, part: str) -> tuple[Tensor | None, Tensor | None]:
        return getattr(self, f"lora_{part}_a", None), getattr(self, f"lora_{part}_b", None)

    def _in_pair(self) -> tuple[Tensor | None, Tensor | None]:
        """Separate adapters for gate and up are one of twice the rank, with a block-diagonal b."""
        (gate_a, gate_b), (up_a, up_b) = self._pair("gate"), self._pair("up")
        rows = []
        if gate_b is not None:
            rows.append(paddle.concat([gate_b, paddle.zeros_like(gate_b)], 2))
        if up_b is not None:
            rows.append(paddle.concat([paddle.zeros_like(up_b), up_b], 2))
        if not rows:
            return self._pair("in")
        columns = [a for a in (gate_a, up_a) if a is not None]
        return paddle.concat(columns, 2), paddle.concat(rows, 1)

    def _cast_lora(self) -> ops.LoRA | None:
        if not self._adapter_pieces or self.merged or self.disable_lora:
            return None
        in_a, in_b, out_a, out_b = auto_cast(*self._in_pair(), *self._pair("out"))
        return ops.LoRA(in_a, in_b, out_a, out_b, self.scaling)

    def _refuse_own_lora(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        """PaddleFormers would not save such adapters, or know of them."""
        raise TypeError(
            "patched experts get, save, load and merge adapters through PaddleFormers' LoRAModel"
        )

    add_lora = merge_lora = lora_state_dict = set_lora_state_dict = _refuse_own_lora

    def merge(self) -> None:
        if self._adapter_pieces and not self.merged:
            self._add_to_weights(self.scaling)
            self.merged = True

    def unmerge(self) -> None:
        if self.merged:
            self._add_to_weights(-self.scaling)
            self.merged = False

    def _add_to_weights(self, scale: float) -> None:
        if self._quantized_weights():
            raise ValueError("adapters cannot be merged into quantised experts, or out of them")
        self._entries.settle()
        with paddle.no_grad(), without_amp():
            for stack, (a, b) in ((self.w_in, self._in_pair()), (self.w_out, self._pair("out"))):
                if a is not None and b is not None:
                    _add_product(stack, a, b, scale)
