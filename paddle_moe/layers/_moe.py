"""The token-choice layer."""

from __future__ import annotations

import functools
import os
from typing import Any

from paddle import LazyGuard, Tensor, in_dynamic_mode

from .._dtypes import DTypeLike, float_name
from .._paddle.layer import (
    is_unmodified,
)
from .._paddle.training import (
    keep_float32,
)
from ..checkpoints import read_layer
from ..distributed._partition import Partition
from ..ops import QuantizedWeight
from ..ops._layer import format_options, quantized_matrices, unpack_quantized, whole_layer
from ..ops._options import flag, positive_int
from ._amp import auto_cast, cast_once
from ._attributes import WithDelegatedOptions
from ._experts import Experts, SharedExpert
from ._fill import fill_state
from ._inference import infer
from ._quantized import Quantizable, quantized_copy
from ._router import Router
from ._sharded import ShardedExperts


class MoELayer(WithDelegatedOptions):
    """A Mixture-of-Experts feed-forward block: y = experts(x, router(x)) + shared_expert(x).

    `router`, `experts` and `shared_expert` are sublayers that you may replace or hook. While you
    do neither, and override none of their methods, the whole layer runs as one op.

    `top_k`, `route`'s options, `activation`, `capacity_factor` and `recompute` are attributes that
    you may assign. The other options are fixed.

    Args:
        activation: see `ops.fused_experts`. The shared expert uses it too.
        bias: give the routed experts biases.
        scoring, renormalize, num_groups, top_groups, group_score, scale: see `ops.route`.
        router_bias, selection_bias, count_load: `Router`'s `bias`, and its options of those names.
        router_dtype: float32 keeps the router's parameters in it, under AMP too; the default is
            `dtype`.
        shared_intermediate_size: the shared expert's width, or 0 for none. Several shared experts
            are one of their summed width.
        shared_gate: scale the shared expert by the sigmoid of a learnt gate.
        capacity_factor, recompute: see `Experts`. The shared expert recomputes too.
        expert_group: a `paddle.distributed` group over which to spread the routed experts. See
            `ShardedExperts`.
    """

    _OWNERS = {
        **dict.fromkeys(Router._OPTIONS, ("router",)),
        **dict.fromkeys(SharedExpert._OPTIONS, ("experts", "shared_expert")),
        "capacity_factor": ("experts",),
    }
    _OPTIONS = tuple(_OWNERS)
    _FIXED = (
        *Experts._FIXED,
        "router_bias",
        "selection_bias",
        "router_dtype",
        "shared_intermediate_size",
        "shared_gate",
        "count_load",
    )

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
        count_load: bool = False,
        capacity_factor: float | None = None,
        recompute: bool = False,
        expert_group: Any = None,
    ) -> None:
        dtype = float_name(dtype)
        super().__init__(dtype=dtype)
        router_dtype = None if router_dtype is None else float_name(router_dtype, "router_dtype")
        if router_dtype not in (None, dtype, "float32"):
            raise ValueError(f"router_dtype must be float32 or {dtype}, got {router_dtype}")
        if flag("shared_gate", shared_gate) and not shared_intermediate_size:
            raise ValueError("shared_gate needs a shared expert: set shared_intermediate_size")
        self.router = Router(
            hidden_size,
            num_experts,
            top_k,
            router_dtype or dtype,
            scoring=scoring,
            renormalize=renormalize,
            num_groups=num_groups,
            top_groups=top_groups,
            group_score=group_score,
            scale=scale,
            bias=flag("router_bias", router_bias),
            selection_bias=selection_bias,
            count_load=count_load,
        )
        if router_dtype == "float32":
            keep_float32(self.router)
        sharded = functools.partial(ShardedExperts, expert_group=expert_group)
        self.experts = (Experts if expert_group is None else sharded)(
            hidden_size,
            intermediate_size,
            num_experts,
            dtype,
            activation=activation,
            bias=bias,
            capacity_factor=capacity_factor,
            recompute=recompute,
        )
        self.shared_expert = (
            SharedExpert(
                hidden_size,
                positive_int("shared_intermediate_size", shared_intermediate_size),
                dtype,
                activation=activation,
                gate=shared_gate,
                recompute=recompute,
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
        router_dtype: DTypeLike = None,
        *,
        revision: str | None = None,
        expert_group: Any = None,
    ) -> MoELayer:
        """Loads one MoE block of a Hugging Face safetensors checkpoint onto the current device.

        Args:
            folder_or_hub_name: of a Hub repository, only the shards with this block are downloaded.
            layer_index: counts from 0, dense layers included.
            dtype: None keeps the stored one. A quantised checkpoint gives a layer like the result
                of `quantize`, whose activations have `dtype`.
            router_dtype: float32 or the layer's dtype. By default, a router that is stored in
                float32 beside narrower experts stays in float32.
            revision: a branch, tag or commit of a Hub repository.
            expert_group: read and hold only this rank's experts.
        """
        dtype = None if dtype is None else float_name(dtype)
        router_dtype = None if router_dtype is None else float_name(router_dtype, "router_dtype")

        def held(count: int) -> range:
            return range(count) if expert_group is None else Partition(expert_group, count).held

        arguments, arrays = read_layer(
            folder_or_hub_name,
            layer_index,
            dtype,
            router_dtype=router_dtype,
            revision=revision,
            held=held,
        )
        if expert_group is not None:  # a subclass need not take it otherwise
            arguments["expert_group"] = expert_group
        if router_dtype is None and arguments["router_dtype"] == arguments["dtype"]:
            arguments["router_dtype"] = None  # so that AMP treats the router like the rest
        with LazyGuard():
            layer = cls(**arguments)
        fill_state(layer, arrays)
        return layer

    def quantize(self, format: str) -> MoELayer:
        """Returns an independent copy for inference, with its experts in `format`.

        docs/quantization.md lists the formats. The shared expert is quantised too. The router,
        biases and the shared gate are not, and nor is a shared expert of a class of your own. The
        copy is frozen and in eval mode.

        A layer made under `paddle.LazyGuard` gives an empty copy, to load a state dict into.
        """
        if not isinstance(self.experts, Experts):
            raise TypeError(
                f"experts must be an Experts to be quantised, got {type(self.experts).__name__}"
            )
        blocks: dict[str, Quantizable] = {"experts.": self.experts}
        if isinstance(self.shared_expert, SharedExpert):
            blocks["shared_expert."] = self.shared_expert
        return quantized_copy(self, format, blocks)

    # Paddle 3's `recompute` refuses a layer whose forward has keyword-only arguments.
    def forward(self, x: Tensor, mask: Tensor | None = None, return_routing: bool = False) -> Any:
        """x and y are [..., H]. Where `mask` [...] is false, no routed expert runs.

        Returns y, or with `return_routing` y, the router's float32 logits [..., E] and its expert
        ids [..., K], from which `router.loss` makes the auxiliary loss.
        """
        if return_routing is not False:
            return_routing = flag("return_routing", return_routing)
        outputs = infer(self, x, mask, return_routing) if in_dynamic_mode() else None
        if outputs is None:
            outputs = self._forward_in_general(x, mask, return_routing)
        return (outputs[0], outputs[1], outputs[3]) if return_routing else outputs[0]

    def _forward_in_general(self, x: Tensor, mask: Tensor | None, with_logits: bool) -> list[Any]:
        router, experts, shared = sublayers = self.router, self.experts, self.shared_expert
        unmodified_shared = shared is None or is_unmodified(shared, SharedExpert)
        unmodified = (
            is_unmodified(router, Router) and is_unmodified(experts, Experts) and unmodified_shared
        )
        # No op takes a quantised shared expert beside unquantised routed ones.
        if unmodified and (_is_quantized(experts) or not _is_quantized(shared)):
            return self._forward_as_one_op(x, mask, with_logits)

        kinds = Router, Experts, SharedExpert
        for_router, for_experts, for_shared = cast_once(x, sublayers, kinds)
        # A replaced router need only take the options that are in use.
        options = {} if mask is None else {"mask": mask}
        logits = None
        if with_logits:
            weights, expert_ids, logits = router(for_router, return_logits=True, **options)
        else:
            weights, expert_ids = router(for_router, **options)
        y = experts(for_experts, expert_ids, weights)
        if shared is not None:
            y = shared(for_shared, add_to=y) if unmodified_shared else y + shared(for_shared)
        return [y, logits, weights, expert_ids]

    def _forward_as_one_op(self, x: Tensor, mask: Tensor | None, with_logits: bool) -> list[Any]:
        router, experts, shared = self.router, self.experts, self.shared_expert
        router_weight, router_bias = router._cast_parameters()
        w_in, w_out, b_in, b_out = experts._weights()
        inputs = [x, router_weight, w_in, w_out, router_bias, router.selection_bias, mask]
        inputs += [b_in, b_out] + ([None] * 3 if shared is None else shared._weights())
        shared_activation = None if shared is None else shared.activation
        formats: list[int] = []
        if _is_quantized(experts):
            formats = format_options(
                experts.activation, shared_activation, *quantized_matrices(inputs)
            )
            inputs = unpack_quantized(inputs)
        # All but the router's tensors and the scales. Quantised values, being bytes, stay so.
        x, w_in, w_out = auto_cast(inputs[0], inputs[2], inputs[3])
        inputs = [x, inputs[1], w_in, w_out, *inputs[4:7], *auto_cast(*inputs[7:12]), *inputs[12:]]
        outputs = whole_layer(
            inputs,
            [experts.activation, shared_activation, experts.capacity_factor, *router._settings()],
            formats=formats,
            recompute=experts._recomputes(),
            logits_gradient=with_logits,
        )
        router._count(outputs[3])
        return outputs


def _is_quantized(block: Quantizable | None) -> bool:
    return block is not None and isinstance(block.w_in, QuantizedWeight)
