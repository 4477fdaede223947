"""Layers in which each expert picks its tokens."""

from __future__ import annotations

from typing import Any, NoReturn

from paddle import Tensor
from paddle.nn import Layer

from .. import ops
from .._dtypes import DTypeLike, float_name
from ..ops._options import MAX_EXPERTS, check_act_type, positive_float, positive_int
from ._amp import auto_cast
from ._experts import Experts
from ._parameters import new_bias, new_matrix
from ._stock import is_stock


class _Scorer(Layer):
    def __init__(self, hidden_size: int, num_experts: int, dtype: str) -> None:
        super().__init__(dtype=dtype)
        self.weight = new_matrix(self, [num_experts, hidden_size], hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        x, weight = auto_cast(x, self.weight)
        return ops.router_gemm(x, weight, "float32")


class ExpertChoiceLayer(Layer):
    """An expert-choice feed-forward block, with no residual. See `ops.expert_choice`.

    In a sequence of S tokens each expert takes ⌈capacity_factor · S / E⌉, so the factor is the mean
    number of experts a token gets. The choice looks at the whole sequence: it is not causal.

    `router` maps x to logits [B, S, E] and may be replaced. `experts` only holds the weights.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        capacity_factor: float = 2.0,
        dtype: DTypeLike = None,
        *,
        activation: str | None = "swiglu",
        bias: bool = False,
        recompute: bool = False,
    ) -> None:
        super().__init__(dtype=float_name(dtype))
        self.capacity_factor = positive_float("capacity_factor", capacity_factor)
        experts = Experts(
            hidden_size,
            intermediate_size,
            num_experts,
            dtype,
            activation=activation,
            bias=bias,
            recompute=recompute,
        )
        self.router = _Scorer(experts.hidden_size, experts.num_experts, self._dtype)
        self.experts = experts

    def quantize(self, format: str) -> NoReturn:
        raise NotImplementedError(
            f"ExpertChoiceLayer cannot be quantised to {format}: only token choice, in MoELayer, "
            "has quantised kernels"
        )

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """x and the result are [B, S, H]. `mask` [B, S] is false for padding."""
        router, experts = self.router, self.experts
        cast, w_in, w_out, b_in, b_out = auto_cast(x, *experts._weights())
        logits = router(cast if is_stock(router, _Scorer) else x)
        return ops.expert_choice(
            cast,
            logits,
            w_in,
            w_out,
            b_in,
            b_out,
            activation=experts.activation,
            capacity_factor=self.capacity_factor,
            mask=mask,
            recompute=experts._recomputes(),
        )


class FusedEcMoe(Layer):
    """Paddle 2.6's `paddle.incubate.nn.FusedEcMoe`, whose state dicts it loads. See `ops.moe`."""

    def __init__(
        self,
        hidden_size: int,
        inter_size: int,
        num_experts: int,
        act_type: str,
        weight_attr: Any = None,
        bias_attr: Any = None,
        *,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__(dtype=float_name(dtype))
        self.act_type = check_act_type(act_type)
        hidden = positive_int("hidden_size", hidden_size)
        inner = positive_int("inter_size", inter_size)
        experts = positive_int("num_experts", num_experts, MAX_EXPERTS)
        self.bmm_weight0 = new_matrix(self, [experts, hidden, inner], hidden, weight_attr)
        self.bmm_bias0 = new_bias(self, [experts, 1, inner], bias_attr)
        self.bmm_weight1 = new_matrix(self, [experts, inner, hidden], inner, weight_attr)
        self.bmm_bias1 = new_bias(self, [experts, 1, hidden], bias_attr)

    def forward(
        self, x: Tensor, gate: Tensor, capacity: int | None = None, mask: Tensor | None = None
    ) -> Tensor:
        x, weight0, bias0, weight1, bias1 = auto_cast(
            x, self.bmm_weight0, self.bmm_bias0, self.bmm_weight1, self.bmm_bias1
        )
        return ops.moe(x, gate, weight0, bias0, weight1, bias1, self.act_type, capacity, mask=mask)
