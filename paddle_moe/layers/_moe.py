"""The token-choice layer."""

from __future__ import annotations

import os

from paddle import LazyGuard, Tensor
from paddle.nn import Layer

from .._dtypes import DTypeLike, float_name
from ..checkpoints import read_layer
from ..ops._call import call_op
from ..ops._options import activation_code, flag, positive_int
from ._experts import Experts, SharedExpert
from ._fill import fill_state
from ._router import Router


class MoELayer(Layer):
    """A Mixture-of-Experts feed-forward block: y = experts(x, router(x)) + shared_expert(x).

    `router`, `experts` and `shared_expert` are sublayers that you may replace or hook. While you
    do neither, the whole layer runs as one op.

    Args:
        activation: see `ops.fused_experts`. The shared expert uses it too.
        bias: give the routed experts biases.
        scoring, renormalize, num_groups, top_groups, group_score, scale: see `ops.route`.
        router_bias, selection_bias: `Router`'s `bias` and `selection_bias`.
        router_dtype: float32 keeps the router's parameters in it; the default is `dtype`.
        shared_intermediate_size: the shared expert's width, or 0 for none. Several shared experts
            are one of their summed width.
        shared_gate: scale the shared expert by the sigmoid of a learnt gate.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        dtype: DTypeLike = None,
        *,
        activation: str | None = "swiglu",
        bias: bool = False,
        scoring: str = "softmax",
        renormalize: bool = False,
        num_groups: int = 1,
        top_groups: int = 1,
        group_score: str = "top2",
        scale: float = 1.0,
        router_bias: bool = False,
        selection_bias: bool = False,
        router_dtype: DTypeLike = None,
        shared_intermediate_size: int = 0,
        shared_gate: bool = False,
    ) -> None:
        dtype = float_name(dtype)
        super().__init__(dtype=dtype)
        router_dtype = dtype if router_dtype is None else float_name(router_dtype, "router_dtype")
        if router_dtype not in (dtype, "float32"):
            raise ValueError(f"router_dtype must be float32 or {dtype}, got {router_dtype}")
        if flag("shared_gate", shared_gate) and not shared_intermediate_size:
            raise ValueError("shared_gate needs a shared expert: set shared_intermediate_size")
        self.router = Router(
            hidden_size,
            num_experts,
            top_k,
            router_dtype,
            scoring=scoring,
            renormalize=renormalize,
            num_groups=num_groups,
            top_groups=top_groups,
            group_score=group_score,
            scale=scale,
            bias=flag("router_bias", router_bias),
            selection_bias=selection_bias,
        )
        self.experts = Experts(
            hidden_size, intermediate_size, num_experts, dtype, activation=activation, bias=bias
        )
        self.shared_expert = (
            SharedExpert(
                hidden_size,
                positive_int("shared_intermediate_size", shared_intermediate_size),
                dtype,
                activation=activation,
                gate=shared_gate,
            )
            if shared_intermediate_size
            else None
        )

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_name: str | os.PathLike[str],
        layer_index: int,
        dtype: DTypeLike = None,
        *,
        revision: str | None = None,
    ) -> MoELayer:
        """Loads one MoE block of a Hugging Face safetensors checkpoint onto the current device.

        Args:
            folder_or_hub_name: of a Hub repository, only the shards with this block are downloaded.
            layer_index: counts from 0, dense layers included.
            dtype: None keeps the stored one, and a float32 router in float32.
            revision: a branch, tag or commit of a Hub repository.
        """
        dtype = None if dtype is None else float_name(dtype)
        arguments, arrays = read_layer(folder_or_hub_name, layer_index, dtype, revision=revision)
        with LazyGuard():
            layer = cls(**arguments)
        fill_state(layer, arrays)
        return layer

    def forward(self, x: Tensor, *, mask: Tensor | None = None) -> Tensor:
        """x and the result are [..., H]. Where `mask` [...] is false, no routed expert runs."""
        router, experts, shared = self.router, self.experts, self.shared_expert
        stock_shared = shared is None or _is_stock(shared, SharedExpert)
        if _is_stock(router, Router) and _is_stock(experts, Experts) and stock_shared:
            return self._forward_as_one_op(x, mask)
        weights, expert_ids = router(x) if mask is None else router(x, mask=mask)
        y = experts(x, expert_ids, weights)
        if shared is None:
            return y
        return shared(x, add_to=y) if stock_shared else y + shared(x)

    def _forward_as_one_op(self, x: Tensor, mask: Tensor | None) -> Tensor:
        router, experts, shared = self.router, self.experts, self.shared_expert
        inputs = [x, router.weight, experts.w_in, experts.w_out]
        inputs += [router.bias, router.selection_bias, mask, experts.b_in, experts.b_out]
        inputs += [None] * 3 if shared is None else [shared.w_in, shared.w_out, shared.gate]
        activations = [
            activation_code(experts.activation),
            activation_code(None if shared is None else shared.activation),
        ]
        ints, floats = router._options()
        return call_op("layer", inputs, activations + ints, floats)[0]


def _is_stock(layer: Layer, kind: type[Layer]) -> bool:
    """Whether skipping the call to this sublayer skips none of the user's code."""
    return (
        type(layer) is kind
        and len(layer._forward_pre_hooks) + len(layer._forward_post_hooks) == 0
        and "forward" not in layer.__dict__
    )
