"""Our experts, with the call and the state dict of the unmodified ones that they replace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import paddle
from paddle import Tensor
from paddle.nn import Layer

from ..._paddle.layer import StateDict, StateRequest, run_state_hooks
from ...layers import ShardedExperts
from ...layers._parameters import new_bias, new_matrix
from ._adapters import WithAdapters
from ._callers import caller_wants_parameters
from ._entries import Entries
from ._layout import Piece
from ._lora_model import extend_lora_model
from ._unmodified_experts import UnmodifiedExperts


def _alias(name: str) -> property:
    return property(
        lambda layer: getattr(layer, name), lambda layer, value: setattr(layer, name, value)
    )


class PatchedExperts(WithAdapters):
    # The trainer spares a parameter weight decay only if "bias" is in its name.
    b_in: Any = _alias("bias_in")
    b_out: Any = _alias("bias_out")

    def __init__(self, original: Layer, described: UnmodifiedExperts, recompute: bool) -> None:
        """Takes the values of `original`, and leaves it as it is."""
        pieces, activation, experts, hidden, intermediate, dtype, adapters, group = described
        has_bias = any(piece.parameter == "bias_in" for piece in pieces)
        options: dict[str, Any] = {"activation": activation, "recompute": recompute}
        if group is not None:
            options["expert_group"] = group
        with paddle.LazyGuard():
            super().__init__(hidden, intermediate, experts, dtype, **options)
            held = self.w_in.shape[0]
            self.bias_in = new_bias(self, [held, 2 * intermediate]) if has_bias else None
            self.bias_out = new_bias(self, [held, hidden]) if has_bias else None
        self._pieces, self._entries = pieces, Entries()
        self.training = original.training
        tensors = dict(original.named_parameters())
        for piece in pieces:
            piece.take(self, tensors[piece.key])
        if adapters:
            self._take_adapters(original, adapters)
        extend_lora_model()

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        self._entries.settle()
        y = super().forward(x, expert_ids, weights)
        return y if y.dtype == x.dtype else y.astype(x.dtype)  # as the unmodified ones do under O1

    def __getstate__(self) -> dict[str, Any]:
        self._entries.settle()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        extend_lora_model()  # This may be another process.

    def _before_conversion(self) -> None:
        self._entries.settle()

    def _state_entries(self, entries: StateDict, request: StateRequest) -> StateDict:
        self._entries.settle()
        if request.for_export:  # `jit.save` needs what its program reads.
            return super()._state_entries(entries, request)
        if not self._quantized_weights():
            self._add_entries(self._all_pieces(), entries, request)
            return run_state_hooks(self, entries) if request.for_saving else entries
        # Quantised weights have only our form, but their adapters keep PaddleFormers' keys.
        entries = super()._state_entries(entries, request)
        for name in {piece.parameter for piece in self._adapter_pieces}:
            del entries[request.prefix + name]
        self._add_entries(self._adapter_pieces, entries, request)
        return entries

    def _add_entries(
        self, pieces: Sequence[Piece], entries: StateDict, request: StateRequest
    ) -> None:
        prefix, only_to_load = request.prefix, request.loading is not None
        for piece in pieces:
            stack = getattr(self, piece.parameter)
            stack = stack if request.keep_vars else stack.detach()
            entries[prefix + piece.key] = self._entries.new(piece, stack, only_to_load)
        new_names = [each.parameter for each in pieces if not each.is_whole_parameter]
        own = self._stack_prefix()
        if new_names and not only_to_load and caller_wants_parameters(f".experts.{own}w_in"):
            entries.update((prefix + own + name, getattr(self, name)) for name in new_names)

    def _stack_prefix(self) -> str:
        """What precedes a stack's name in the key under which its optimiser state is saved."""
        return ""


class PatchedShardedExperts(PatchedExperts, ShardedExperts):
    """This rank's share of an expert-parallel block's experts."""

    def _new_matrix(self, shape: list[int]) -> Tensor:
        """`ShardedExperts` would draw a seed, and so change the model's later random numbers."""
        return new_matrix(self, shape, shape[-2])

    def _mark_parameters(self) -> None:
        """The stacks get the marks of the tensors that they replace."""

    def _stack_prefix(self) -> str:
        """A checkpoint would take stacks with one key for copies, and keep only one rank's."""
        return f"held_{self.local_experts[0]}_to_{self.local_experts[-1]}."

    def quantize(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise TypeError("the patched experts of an expert-parallel block cannot be quantised")


class PatchedStackedExperts(PatchedExperts):
    """For `fd_fallback=True`, whose sharded checkpoints hold each stack as one matrix."""

    def sharded_state_dict(self, structured_name_prefix: str = "") -> dict[str, Any]:
        from paddle.distributed import build_sharded_state_dict  # only in Paddle 3.3

        state = self.state_dict()
        # With adapters, PaddleFormers leaves the stacks as they are.
        if not (self._quantized_weights() or self._adapter_pieces):
            state = {key: each.reshape([-1, each.shape[-1]]) for key, each in state.items()}
        return build_sharded_state_dict(state, None, structured_name_prefix)


class PatchedGptOssExperts(PatchedExperts):
    def forward(self, x: Tensor, router_indices: Tensor, routing_weights: Tensor) -> Tensor:
        """Its router gives a weight for every expert, [T, E], and x is [B, S, H]."""
        weights = paddle.take_along_axis(routing_weights, router_indices, 1, broadcast=False)
        y = super().forward(x.reshape([-1, self.hidden_size]), router_indices, weights)
        return y.reshape([x.shape[0], -1, self.hidden_size])
