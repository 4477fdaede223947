"""Layers in which each expert picks its tokens."""

from __future__ import annotations

from typing import Any, NoReturn

import paddle
from paddle import Tensor
from paddle.nn import Layer

from .. import ops
from .._dtypes import DTypeLike, float_name
from .._paddle.layer import is_unmodified, skippable
from .._paddle.tensors import check_tensor
from .._paddle.training import without_amp
from ..ops._activations import ActivationLike
from ..ops._arguments import MAX_EXPERTS, capacity_of, positive_float, positive_int
from ._amp import auto_cast
from ._attributes import WithDelegatedOptions, WithOptions
from ._experts import Experts
from ._parameters import new_bias, new_matrix


@skippable()
class _Scorer(Layer):
    def __init__(self, hidden_size: int, num_experts: int, dtype: str) -> None:
        super().__init__(dtype=dtype)
        self.weight = new_matrix(self, [num_experts, hidden_size], hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        x, weight = auto_cast(x, self.weight)
        return ops.router_gemm(x, weight, "float32")


def _fits_fused_op(experts: Any) -> bool:
    """It can stand for a subclass that keeps our `forward`, but takes no adapter or `main_grad`."""
    if not (isinstance(experts, Experts) and is_unmodified(experts, type(experts))):
        return False
    return experts._lora_scale is None and not experts.fuse_main_grad


class ExpertChoiceLayer(WithDelegatedOptions):
    """An expert-choice feed-forward block, with no residual. See `ops.expert_choice`.

    In a sequence of S tokens each expert takes ⌈capacity_factor · S / E⌉, so the factor is the mean
    number of experts a token gets. The choice looks at the whole sequence: it is not causal.

    `router` maps x to logits [B, S, E] and may be replaced. If you replace or hook `experts`, or
    override its `forward`, it is called with a row for each token that an expert took.
    """

    _OWNERS = dict.fromkeys(("activation", "recompute"), ("experts",))
    _OPTIONS = (*_OWNERS, "capacity_factor")
    _FIXED = Experts._FIXED

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        capacity_factor: float = 2.0,
        dtype: DTypeLike = None,
        *,
        activation: ActivationLike = "swiglu",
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
        self.router = _Scorer(experts.hidden_size, experts.num_experts, float_name(dtype))
        self.experts = experts

    def quantize(self, format: str) -> NoReturn:
        raise NotImplementedError(
            f"ExpertChoiceLayer cannot be quantised to {format}: only token choice, in MoELayer, "
            "has quantised kernels"
        )

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """x and the result are [B, S, H]. `mask` [B, S] is false for padding."""
        router, experts = self.router, self.experts
        if getattr(experts, "capacity_factor", None) is not None:
            raise ValueError(
                "experts.capacity_factor is for token choice: set the layer's capacity_factor"
            )
        if getattr(experts, "batch_invariant", False):
            raise ValueError(
                "experts.batch_invariant is for token choice: here the other tokens of a sequence "
                "decide a token's experts"
            )
        if not _fits_fused_op(experts):
            return self._forward_through_experts(x, router(x), mask)
        cast, w_in, w_out, b_in, b_out = auto_cast(
            x, experts.w_in, experts.w_out, experts.b_in, experts.b_out
        )
        logits = router(cast if is_unmodified(router, _Scorer) else x)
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

    def _forward_through_experts(self, x: Tensor, logits: Tensor, mask: Tensor | None) -> Tensor:
        """Paddle's own ops move the rows here, because ours take at most 128 experts a token."""
        check_tensor("x", x)
        if x.ndim != 3 or x.shape[:2] != logits.shape[:-1]:
            raise ValueError(
                f"x and the logits must have shapes [B, S, H] and [B, S, E], got {list(x.shape)} "
                f"and {list(logits.shape)}"
            )
        (_, length, hidden), count = x.shape, logits.shape[-1]
        if length < 0:
            raise NotImplementedError("with experts of your own, a static graph needs a known S")
        factor = self.capacity_factor
        capacity = length // 16 if factor is None else capacity_of(factor, length, count)
        if capacity == 0 or 0 in x.shape:
            return paddle.zeros_like(x)
        weights, token_ids = ops.expert_choice_route(logits, capacity, mask)
        with without_amp():
            every_expert = paddle.arange(count, dtype="int32").reshape([1, count, 1])
            expert_ids = (every_expert + 1) * (token_ids >= 0).astype("int32") - 1
            starts = (
                paddle.arange(paddle.shape(weights)[0], dtype="int32").reshape([-1, 1, 1]) * length
            )
            places = (starts + token_ids.clip(min=0)).flatten()
            tokens = x.reshape([-1, hidden]).astype("float32")  # the CPU adds only in float32
            rows = paddle.gather(tokens, places).astype(x.dtype)
            expert_ids, weights = expert_ids.reshape([-1, 1]), weights.reshape([-1, 1])
        rows = self.experts(rows, expert_ids, weights)
        with without_amp():
            # A row that no token fills must add nothing, whatever the experts made of it.
            wide = rows.astype("float32")
            wide = paddle.where((expert_ids >= 0).expand_as(wide), wide, paddle.zeros_like(wide))
            y = paddle.scatter_nd_add(paddle.zeros_like(tokens), places.unsqueeze(1), wide)
            return y.astype(rows.dtype).reshape([-1, length, hidden])


class FusedEcMoe(WithOptions):
    """Paddle 2.6's `paddle.incubate.nn.FusedEcMoe`, whose state dicts it loads. See `ops.moe`."""

    _OPTIONS = ("act_type",)
    _FIXED = ("hidden_size", "inter_size", "num_experts", "weight_attr", "bias_attr", "dtype")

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
        self.act_type = act_type
        hidden = positive_int("hidden_size", hidden_size)
        intermediate = positive_int("inter_size", inter_size)
        experts = positive_int("num_experts", num_experts, MAX_EXPERTS)
        self.bmm_weight0 = new_matrix(self, [experts, hidden, intermediate], hidden, weight_attr)
        self.bmm_bias0 = new_bias(self, [experts, 1, intermediate], bias_attr)
        self.bmm_weight1 = new_matrix(
            self, [experts, intermediate, hidden], intermediate, weight_attr
        )
        self.bmm_bias1 = new_bias(self, [experts, 1, hidden], bias_attr)

    def _sizes(self) -> dict[str, int]:
        experts, hidden, intermediate = self.bmm_weight0.shape
        return {"hidden_size": hidden, "inter_size": intermediate, "num_experts": experts}

    def forward(
        self, x: Tensor, gate: Tensor, capacity: int | None = None, mask: Tensor | None = None
    ) -> Tensor:
        x, weight0, bias0, weight1, bias1 = auto_cast(
            x, self.bmm_weight0, self.bmm_bias0, self.bmm_weight1, self.bmm_bias1
        )
        return ops.moe(x, gate, weight0, bias0, weight1, bias1, self.act_type, capacity, mask=mask)
