"""The token-choice layer."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from typing import Any

from paddle import LazyGuard, Tensor, in_dynamic_mode

from .._dtypes import DTypeLike, float_name
from .._formats import variant_of
from .._paddle.tracing import in_sot
from .._paddle.training import amp_dtype, keep_float32, keeps_float32
from ..checkpoints import read_layer
from ..distributed._partition import Partition
from ..distributed._slices import Slice
from ..distributed._sums import sum_parts
from ..ops._activations import ActivationLike
from ..ops._arguments import flag, positive_int
from ..ops._dispatch import call_layer
from ..ops._lora import ADAPTER_NAMES
from ._amp import cast_matrix
from ._attributes import WithDelegatedOptions, WithGemmOptions
from ._composed import call_sublayers
from ._entries import check_mapping
from ._experts import Experts, SharedExpert
from ._fill import fill_state
from ._gather import gather
from ._groups import check_one_group, expert_builders
from ._quantized import Quantizable, quantized_copy
from ._refill import refill
from ._router import Router
from ._sliced import SlicedExperts

# The inputs that AMP casts. The router's are not cast if it keeps float32.
_CAST = ("x", "w_in", "w_out", "b_in", "b_out", "shared_w_in", "shared_w_out", "shared_gate")
_CAST_WITH_ROUTER = (*_CAST, "router_weight", "router_bias")


class MoELayer(WithDelegatedOptions):
    """A Mixture-of-Experts feed-forward block: y = experts(x, router(x)) + shared_expert(x).

    `router`, `experts` and `shared_expert` are sublayers that you may replace or hook. While you
    do neither, and override none of their methods, the whole layer runs as one op.

    `top_k`, `route`'s options, `activation`, `capacity_factor`, `recompute`, `weight_on_input`,
    `fuse_main_grad`, `batch_invariant` and `max_tokens_per_rank` are attributes that you may
    assign. The other options are fixed.

    Args:
        activation: a name, or an `Activation`. The shared expert uses it too.
        bias: give the routed experts biases.
        scoring, renormalize, num_groups, top_groups, group_score, scale: see `ops.route`.
        router_bias, selection_bias, count_load, hash_vocab_size: `Router`'s `bias`, and its
            options of those names.
        router_dtype: float32 keeps the router's parameters in it, under AMP too; the default is
            `dtype`.
        shared_intermediate_size: the shared expert's width, or 0 for none. Several shared experts
            are one of their summed width.
        shared_gate: scale the shared expert by the sigmoid of a learnt gate.
        capacity_factor, recompute: see `Experts`. The shared expert recomputes too.
        weight_on_input: see `Experts`.
        fuse_main_grad, batch_invariant: see `Experts`. The router and the shared expert take them
            too.
        expert_group: a `paddle.distributed` group over which to spread the routed experts. See
            `ShardedExperts`.
        max_tokens_per_rank: see `ShardedExperts`.
        tensor_group: a `paddle.distributed` group whose ranks each hold a slice of every expert's
            width. They all pass the same x, and all get the whole y and the whole gradient of x.
    """

    _OWNERS = {
        **dict.fromkeys(Router._OPTIONS, ("router",)),
        **dict.fromkeys(SharedExpert._OPTIONS, ("experts", "shared_expert")),
        **dict.fromkeys(("capacity_factor", "weight_on_input"), ("experts",)),
        "max_tokens_per_rank": ("experts",),
        **dict.fromkeys(WithGemmOptions._OPTIONS, ("experts", "router", "shared_expert")),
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
        "hash_vocab_size",
    )

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        dtype: DTypeLike = None,
        *,
        activation: ActivationLike = "swiglu",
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
        weight_on_input: bool = False,
        hash_vocab_size: int = 0,
        expert_group: Any = None,
        fuse_main_grad: bool = False,
        batch_invariant: bool = False,
        max_tokens_per_rank: int | None = None,
        tensor_group: Any = None,
    ) -> None:
        dtype = float_name(dtype)
        super().__init__(dtype=dtype)
        router_dtype = None if router_dtype is None else float_name(router_dtype, "router_dtype")
        if router_dtype not in (None, dtype, "float32"):
            raise ValueError(f"router_dtype must be float32 or {dtype}, got {router_dtype}")
        if flag("shared_gate", shared_gate) and not shared_intermediate_size:
            raise ValueError("shared_gate needs a shared expert: set shared_intermediate_size")
        new_experts, new_shared = expert_builders(expert_group, max_tokens_per_rank, tensor_group)
        gemm_options = {"fuse_main_grad": fuse_main_grad, "batch_invariant": batch_invariant}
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
            hash_vocab_size=hash_vocab_size,
            **gemm_options,
        )
        if router_dtype == "float32":
            keep_float32(self.router)
        self.experts = new_experts(
            hidden_size,
            intermediate_size,
            num_experts,
            dtype,
            activation=activation,
            bias=bias,
            capacity_factor=capacity_factor,
            recompute=recompute,
            weight_on_input=weight_on_input,
            **gemm_options,
        )
        self.shared_expert = (
            new_shared(
                hidden_size,
                positive_int("shared_intermediate_size", shared_intermediate_size),
                dtype,
                activation=activation,
                gate=shared_gate,
                recompute=recompute,
                **gemm_options,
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
        tensor_group: Any = None,
        model_type: str | None = None,
        **layer_options: Any,
    ) -> MoELayer:
        """Loads one MoE block of a Hugging Face safetensors checkpoint onto the current device.

        Args:
            folder_or_hub_name: of a Hub repository, only the shards with this block are downloaded.
            layer_index: counts from 0, dense layers included. Those for multi-token prediction
                come last.
            dtype: None keeps the stored one. A quantised checkpoint gives a layer like the result
                of `quantize`, whose activations have `dtype`.
            router_dtype: float32 or the layer's dtype. By default, a router that is stored in
                float32 beside narrower experts stays in float32.
            revision: a branch, tag or commit of a Hub repository.
            expert_group: read and hold only this rank's experts.
            tensor_group: read and hold only this rank's slice of every expert.
            model_type: read the checkpoint as one of this family, whatever its config says.
            layer_options: arguments of the constructor, which override those from the config.
        """
        inspect.signature(cls).bind_partial(**layer_options)  # before anything is downloaded
        check_one_group(expert_group, tensor_group)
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
            share=None if tensor_group is None else Slice(tensor_group),
            model_type=model_type,
            **layer_options,
        )
        groups = {"expert_group": expert_group, "tensor_group": tensor_group}
        # A subclass need not take the groups unless they are in use.
        arguments |= {name: group for name, group in groups.items() if group is not None}
        if router_dtype is None and arguments["router_dtype"] == arguments["dtype"]:
            arguments["router_dtype"] = None  # so that AMP treats the router like the rest
        with LazyGuard():
            layer = cls(**arguments)
        fill_state(layer, arrays)
        return layer

    def quantize(
        self, format: str, *, group_size: int | None = None, zero_point: bool = False
    ) -> MoELayer:
        """Returns an independent copy, with its experts in `format`.

        docs/quantization.md lists the formats, and `ops.quantize_weight` the options of int4. The
        shared expert is quantised too. The router, biases and the shared gate are not, and nor is a
        shared expert of a class of your own. The copy is in eval mode, and frozen except for its
        adapters, which stay unmerged.

        A layer made under `paddle.LazyGuard` gives an empty copy, to load a state dict into.
        """
        blocks = self._blocks("be quantised")
        return quantized_copy(self, variant_of(format, group_size, zero_point), blocks)

    def refill(self, state_dict: Mapping[str, Any]) -> None:
        """Makes a quantised layer what `quantize` would make of a layer with this state dict.

        No tensor's address changes, so CUDA graphs and traced programs see the new values. If the
        state dict does not fit, nothing is written.
        """
        refill(self, state_dict, self._blocks("be refilled"))

    def add_lora(self, rank: int = 16, alpha: float = 32) -> None:
        """Gives the routed experts adapters, and freezes their matrices and biases.

        The router and the shared expert stay as they are. See `Experts.add_lora`.
        """
        self._own_experts("have adapters").add_lora(rank, alpha)

    def merge_lora(self) -> None:
        """Adds the adapters to the matrices, in place, and removes them.

        A quantised layer becomes an unquantised one, its shared expert included, because rounding
        again would undo much of what the adapters have learnt. See `Experts.merge_lora`.
        """
        experts = self._own_experts("have adapters")
        was_quantized = bool(experts._quantized_weights())
        experts.merge_lora()
        if was_quantized and isinstance(self.shared_expert, SharedExpert):
            self.shared_expert._dequantize()

    def lora_state_dict(self) -> dict[str, Tensor]:
        """The adapters, under their keys in `state_dict`, and `experts.lora_scale`."""
        state = self._own_experts("have adapters").lora_state_dict()
        return {f"experts.{name}": each for name, each in state.items()}

    def set_lora_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads the result of `lora_state_dict`. A layer that has no adapters gets them."""
        check_mapping("state", state)
        self._own_experts("have adapters")._load_lora(state, "experts.")

    def _own_experts(self, purpose: str) -> Experts:
        if not isinstance(self.experts, Experts):
            raise TypeError(
                f"experts must be an Experts to {purpose}, got {type(self.experts).__name__}"
            )
        return self.experts

    def _blocks(self, purpose: str) -> dict[str, Quantizable]:
        """The sublayers that can be quantised, by their prefixes."""
        blocks: dict[str, Quantizable] = {"experts.": self._own_experts(purpose)}
        if isinstance(self.shared_expert, SharedExpert):
            blocks["shared_expert."] = self.shared_expert
        return blocks

    # Paddle 3's `recompute` refuses a layer whose forward has keyword-only arguments.
    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        return_routing: bool = False,
        expert_ids: Tensor | None = None,
    ) -> Any:
        """x and y are [..., H]. Where `mask` [...] is false, no routed expert runs.

        Given `expert_ids` [..., K] take the place of the router's choice. Their weights still come
        from its scores, with gradients.

        Returns y, or with `return_routing` y, the router's float32 logits [..., E] and its expert
        ids [..., K], from which `router.loss` makes the auxiliary loss.
        """
        if return_routing is not False:
            return_routing = flag("return_routing", return_routing)
        eager = in_dynamic_mode() and not in_sot()
        gathered = gather(self, x, mask, expert_ids, eager)
        if gathered is None:
            return call_sublayers(self, x, mask, return_routing, expert_ids)

        router, experts, inputs, settings = gathered
        if not eager or amp_dtype():
            for name in _CAST if keeps_float32(router) else _CAST_WITH_ROUTER:
                inputs[name] = cast_matrix(inputs[name])
        if experts._lora_scale is not None:
            for name in ADAPTER_NAMES:
                inputs[name] = cast_matrix(getattr(experts, name))
        counts = router._is_counting()
        outputs = call_layer(inputs, settings, experts.training, eager, return_routing, counts)
        if type(experts) is SlicedExperts:
            outputs[0] = sum_parts(experts.tensor_group, outputs[0])
        if not (return_routing or counts):
            return outputs[0]
        y, logits, _, expert_ids = outputs[:4]
        router._count(expert_ids)
        return (y, logits, expert_ids) if return_routing else y
