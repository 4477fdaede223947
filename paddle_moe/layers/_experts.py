"""Feed-forward experts: routed and shared."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from paddle import Tensor

from .. import ops
from .._dtypes import DTypeLike, float_name
from .._formats import variant_of
from .._paddle.layer import skippable
from ..ops._activations import ActivationLike, as_activation
from ..ops._arguments import MAX_EXPERTS, flag, positive_int
from ..ops._exchange import Rows
from ..ops._experts import run_experts
from ..ops._options import check_batch_invariance
from ._amp import auto_cast, cast_matrix
from ._lora import WithLoRA
from ._parameters import new_bias, new_matrix
from ._quantized import Quantizable, quantized_copy
from ._refill import refill

_Self = TypeVar("_Self", bound="_FeedForward")


class _FeedForward(Quantizable):
    """`w_in` [*stack, H, 2I] (or I, if the activation is not gated) and `w_out` [*stack, I, H]."""

    _OPTIONS: tuple[str, ...] = (*Quantizable._OPTIONS, "activation", "recompute")
    _FIXED: tuple[str, ...] = ("hidden_size", "intermediate_size", "dtype", "tensor_group")

    def __init__(
        self,
        stack: list[int],
        hidden_size: int,
        intermediate_size: int,
        activation: ActivationLike,
        dtype: DTypeLike,
        recompute: bool,
    ) -> None:
        super().__init__(dtype=float_name(dtype))
        self.activation = activation
        self.recompute = recompute
        hidden = positive_int("hidden_size", hidden_size)
        intermediate = positive_int("intermediate_size", intermediate_size)
        width = self._own_width(intermediate)
        columns = 2 * width if as_activation(activation).gated else width
        self.w_in = self._new_matrix([*stack, hidden, columns])
        self.w_out = self._new_w_out([*stack, width, hidden])
        self.__dict__.update(self._sizes())

    def _sizes(self) -> dict[str, int]:
        intermediate, hidden = self.w_out.shape[-2:]
        return {"hidden_size": hidden, "intermediate_size": intermediate}

    def _own_width(self, whole: int) -> int:
        return whole

    def _new_matrix(self, shape: list[int]) -> Tensor:
        return new_matrix(self, shape, shape[-2])

    def _new_w_out(self, shape: list[int]) -> Tensor:
        return self._new_matrix(shape)

    def quantize(
        self: _Self, format: str, *, group_size: int | None = None, zero_point: bool = False
    ) -> _Self:
        """A quantised copy. See `MoELayer.quantize`."""
        return quantized_copy(self, variant_of(format, group_size, zero_point), {"": self})

    def refill(self, state_dict: Mapping[str, Any]) -> None:
        """Gives a quantised layer new weights, in place. See `MoELayer.refill`."""
        refill(self, state_dict, {"": self})

    def _recomputes(self) -> bool:
        """Always in eval mode, so that an exported model keeps nothing for a backward pass."""
        return self.recompute or not self.training

    def extra_repr(self) -> str:
        format = f", format={self.w_in.format}" if self._quantized_weights() else ""
        return f"w_in={list(self.w_in.shape)}, activation={self.activation}{format}"


@skippable()
class Experts(WithLoRA, _FeedForward):
    """E experts, stacked. See `ops.fused_experts`.

    Args:
        bias: add the parameters `b_in` and `b_out`, [E, N].
        capacity_factor: an expert keeps its first ⌈capacity_factor · T · K / E⌉ tokens. None drops
            nothing.
        recompute: compute the pre-activation again in the backward pass, rather than keep it.
        weight_on_input: a routing weight multiplies the expert's input instead of its result.
        fuse_main_grad: add a matrix's gradient, unrounded, to its float32 `main_grad` if it has
            that attribute.
        batch_invariant: give a token the same bits in any batch, in training and in inference.
    """

    _OPTIONS = (*_FeedForward._OPTIONS, "capacity_factor", "weight_on_input")
    _FIXED = (*_FeedForward._FIXED, "num_experts", "bias", "expert_group")
    weight_on_input = False  # A layer that an earlier release pickled has no such attribute.

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        dtype: DTypeLike = None,
        *,
        activation: ActivationLike = "swiglu",
        bias: bool = False,
        capacity_factor: float | None = None,
        recompute: bool = False,
        weight_on_input: bool = False,
        fuse_main_grad: bool = False,
        batch_invariant: bool = False,
    ) -> None:
        experts = positive_int("num_experts", num_experts, MAX_EXPERTS)
        super().__init__([experts], hidden_size, intermediate_size, activation, dtype, recompute)
        self.capacity_factor = capacity_factor
        self.weight_on_input = weight_on_input
        self.fuse_main_grad = fuse_main_grad
        self.batch_invariant = batch_invariant
        bias = flag("bias", bias)
        self.b_in = new_bias(self, [experts, self.w_in.shape[-1]]) if bias else None
        self.b_out = new_bias(self, [experts, self.hidden_size]) if bias else None

    def _sizes(self) -> dict[str, int]:
        return super()._sizes() | {"num_experts": self.w_out.shape[0]}

    def _set_option(self, name: str, value: Any) -> None:
        options = self._settings() | {name: value}
        check_batch_invariance(options.get("batch_invariant"), options.get("capacity_factor"))
        super()._set_option(name, value)

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        limits = {"capacity_factor": self.capacity_factor}
        return self._run(auto_cast(x)[0], expert_ids, weights, limits, None)

    def _run(
        self,
        x: Rows,
        expert_ids: Tensor,
        weights: Tensor,
        limits: dict[str, Any],
        out_dtype: DTypeLike,
    ) -> Tensor:
        """`limits` are the settings that bound the experts' rows."""
        return self._run_on(
            x, expert_ids, weights, self.b_out, self._cast_lora(), limits, out_dtype
        )

    def _run_on(
        self,
        x: Rows,
        expert_ids: Tensor,
        weights: Tensor,
        b_out: Tensor | None,
        lora: ops.LoRA | None,
        limits: dict[str, Any],
        out_dtype: DTypeLike,
    ) -> Tensor:
        """A tensor group gives its own forms of `b_out` and of the adapters."""
        b_in, b_out = auto_cast(self.b_in, b_out)
        inputs = {
            "x": x,
            "expert_ids": expert_ids,
            "weights": weights,
            "w_in": cast_matrix(self.w_in),
            "w_out": cast_matrix(self.w_out),
            "b_in": b_in,
            "b_out": b_out,
        }
        settings = {
            "activation": self.activation,
            "recompute": self._recomputes(),
            "weight_on_input": self.weight_on_input,
            "batch_invariant": self.batch_invariant,
            "fuse_main_grad": self._fuses_main_grad(),
        }
        settings.update(limits)
        return run_experts(inputs, settings, lora, out_dtype)


@skippable()
class SharedExpert(_FeedForward):
    """An expert that takes every token. With `gate`, it is scaled by σ(x · gateᵀ), gate [1, H]."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        dtype: DTypeLike = None,
        *,
        activation: ActivationLike = "swiglu",
        gate: bool = False,
        recompute: bool = False,
        fuse_main_grad: bool = False,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__([], hidden_size, intermediate_size, activation, dtype, recompute)
        self.fuse_main_grad = fuse_main_grad
        self.batch_invariant = batch_invariant
        gate = flag("gate", gate)
        self.gate = new_matrix(self, [1, self.hidden_size], self.hidden_size) if gate else None

    def forward(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        return self._run(x, self.gate, add_to)

    def _run(self, x: Tensor, gate: Tensor | None, add_to: Tensor | None) -> Tensor:
        x, gate, add_to = auto_cast(x, gate, add_to)
        w_in, w_out = cast_matrix(self.w_in), cast_matrix(self.w_out)
        return ops.shared_expert(
            x,
            w_in,
            w_out,
            gate=gate,
            add_to=add_to,
            activation=self.activation,
            recompute=self._recomputes(),
            batch_invariant=self.batch_invariant,
            fuse_main_grad=self._fuses_main_grad(),
        )
