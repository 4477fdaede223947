"""Our experts in PaddleFleet's MoE layers. Importing this module does not import PaddleFleet.

It has run only against a stand-in. docs/hosts.md names the source that it follows.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayerContext
from paddle.nn import Layer

from .. import ops
from .._dtypes import to_tensor
from ..ops._activations import Activation, ActivationLike
from ._takeover import (
    Arguments,
    NotCoveredError,
    Takeover,
    check_tensor_is,
    check_unset,
    warn_left,
)

__all__ = ["patch"]

_HOST = "PaddleFleet"
# The host's slot for SonicMoE would ignore these, or needs more for them than we give.
_UNSUPPORTED = (
    *("using_sonic_moe", "fp8", "use_w4a8", "use_accuracy_compatible"),
    *("use_auto_subbatch", "moe_subbatch_token_num_after_dispatch", "recompute_moe_premute"),
    *("dw_p2p_overlap", "defer_expert_up_gate_dw", "defer_expert_down_dw"),
)


def patch(model: Layer) -> list[str]:
    """Runs the routed experts of each PaddleFleet MoE layer in `model` on our kernels.

    Parameters, routers, dispatch and the state dict stay as they are. Call it on every rank. A
    layer that we do not cover is left to PaddleFleet, with a `RuntimeWarning` that says why. A
    patched layer's first call compares a test batch with PaddleFleet's own result, and raises
    `RuntimeError` if they differ.

    Returns:
        The names of the layers that it patched, as in `model.named_sublayers()`. Layers that were
        patched already are left out.

    Raises:
        ValueError: if the model has no such layer.
    """
    if not isinstance(model, Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, got {type(model).__name__}")
    layers = dict(model.named_sublayers(include_self=True))
    # PaddleFleet's classes have lived in more than one package, so attributes identify them.
    found = {name: each for name, each in layers.items() if "using_sonic_moe" in vars(each)}
    if not found:
        raise ValueError(
            f"found no PaddleFleet MoE layer in {type(model).__name__}: no sublayer has the "
            "attribute using_sonic_moe"
        )
    patched, left = [], defaultdict(list)
    for name, layer in found.items():
        if any(isinstance(each, _RoutedExperts) for each in vars(layer).values()):
            continue
        label = name or type(layer).__name__
        try:
            if type(layers.get(name.rpartition(".")[0])).__name__ == "TransformerLayerWithOverlap":
                raise NotCoveredError("forward_backward_overlap_scheduler is not supported")
            kind = _ExpertParallel if layer.expert_model_parallel_size > 1 else _OneCard
            setattr(layer, kind.method_name, kind(label, layer))
            patched.append(name)
        except (AttributeError, NotCoveredError) as reason:
            left[str(reason)].append(label)
    for text, labels in left.items():
        warn_left(", ".join(labels), _HOST, text)
    return patched


class _RoutedExperts(Takeover):
    """Runs the host's method with our op in its slot for SonicMoE.

    The slot is open only during that call, so no other code takes the weights for SonicMoE's.
    """

    host = _HOST
    needed: tuple[str, ...] = (
        "hidden_states",
        "routing_map",
        "probs",
        "topk_indices",
        "topk_weights",
    )
    method_name: str

    def __init__(self, name: str, layer: Layer) -> None:
        super().__init__(name, layer, self.method_name)
        self.layer = layer
        self._slot_was_used = False
        self.check({})

    def check(self, arguments: Arguments) -> None:
        """Each call checks again, since LoRA, for one, may replace the experts after `patch`."""
        layer = self.layer
        check_unset(layer, _UNSUPPORTED)
        flag = getattr(inspect.getmodule(self.method), "use_accuracy_compatible_kernel", None)
        if flag is not None and flag():
            raise NotCoveredError("FLAGS_use_accuracy_compatible_kernel is not supported")
        experts = getattr(layer, "grouped_gemm_experts", None)
        if experts is None:
            raise NotCoveredError("its experts are not stacked: set moe_expert_fusion=True")
        names = [name for name, _ in experts.named_parameters()]
        if type(experts).__name__ != "GroupedMLPExpert" or names != ["weight1", "weight2"]:
            raise NotCoveredError(
                "its experts must be a GroupedMLPExpert with only weight1 and weight2, got a "
                f"{type(experts).__name__} with {', '.join(names)}"
            )
        if "forward" in vars(experts):
            raise NotCoveredError("its experts' forward is replaced")
        check_unset(experts, ["activation_recompute"])
        if not (
            experts.config.gated_linear_unit
            and experts.config.hidden_act is paddle.nn.functional.silu
            and getattr(layer, "_activation_type", "swiglu") == "swiglu"
        ):
            raise NotCoveredError("its activation is not SwiGLU")
        count, intermediate, hidden = experts.weight2.shape
        check_tensor_is(experts, "weight1", paddle.bfloat16, [count, hidden, 2 * intermediate])
        check_tensor_is(experts, "weight2", paddle.bfloat16, [count, intermediate, hidden])

    def run(self, arguments: Arguments) -> Tensor:
        with (
            _assigned(self.layer, "using_sonic_moe", True),
            _assigned(self.layer.grouped_gemm_experts, "forward", self._slot),
        ):
            return self.method(**arguments)

    def _slot(
        self,
        hidden_states: Tensor,
        topk_indices: Tensor,
        topk_scores: Tensor,
        use_fp8: bool = False,
        *,
        tokens_per_expert: Any = None,
        recompute_moe_gate_up: bool = False,
        **others: Any,
    ) -> Tensor:
        """Ids are local, or −1. The router has already normalised and scaled the scores."""
        for name, value in (others | {"use_fp8": use_fp8}).items():
            if value is not None and value is not False:
                raise NotCoveredError(f"the experts' argument {name} is not supported")
        self._slot_was_used = True
        experts = self.layer.grouped_gemm_experts
        return ops.fused_experts(
            hidden_states,
            topk_indices,
            topk_scores,
            experts.weight1,
            experts.weight2,
            activation=self._activation(),
            recompute=bool(recompute_moe_gate_up),
            fuse_main_grad=True,
        )

    def _activation(self) -> ActivationLike:
        limit = getattr(self.layer.config, "activation_func_clamp_value", None) or 0
        return Activation("swiglu_limit_before", limit=limit) if limit > 0 else "swiglu"

    def run_both(self, x: Tensor, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """The router takes no part, so its counters and losses stay as they are."""
        shape = x.shape[0], self.layer.num_experts
        ids = random.random(shape).argsort()[:, : self.layer.num_experts_per_tok].astype(np.int64)
        # They do not sum to one, so that a host which normalises them is noticed.
        weights = random.uniform(0.5, 1.5, ids.shape).astype(np.float32)
        probs = np.zeros(shape, np.float32)
        np.put_along_axis(probs, ids, weights, axis=1)
        routing: dict[str, np.ndarray] = {
            "topk_indices": ids,
            "topk_weights": weights,
            "probs": probs,
            "routing_map": (probs > 0).astype(np.float32),
        }

        def arguments() -> Arguments:
            """Each run gets its own tensors, since the host may free or change them."""
            tensors = {name: to_tensor(array, x.place) for name, array in routing.items()}
            return dict.fromkeys(self.needed) | tensors | {"hidden_states": x.clone()}

        with (
            # Refined recompute would keep the test batch's result for the backward pass.
            _assigned(self.layer, "use_rr_deepep_combine", False),
            # A PyLayer saves tensors even under no_grad, and non-reentrant recompute counts them.
            _assigned(PyLayerContext, "save_for_backward", lambda *_: None),
        ):
            results = self.method(**arguments()), self.run(arguments())
        if not self._slot_was_used:
            raise NotCoveredError("using_sonic_moe no longer leads to its experts' forward")
        return results


class _OneCard(_RoutedExperts):
    method_name = "_forward_single_card_grouped_gemm_moe"

    def check(self, arguments: Arguments) -> None:
        super().check(arguments)
        # Here the host's own experts ignore the clamp, and its SonicMoE applies it.
        if self._activation() != "swiglu":
            raise NotCoveredError("activation_func_clamp_value needs expert parallelism")


class _ExpertParallel(_RoutedExperts):
    """The comparison includes dispatch and combine, so it makes the same calls on every rank."""

    method_name = "fusion_moe_forward"
    needed = (*_RoutedExperts.needed, "combine_overlap_handle")

    def check(self, arguments: Arguments) -> None:
        if (dispatcher := self.layer.moe_token_dispatcher_type) != "deepep":
            raise NotCoveredError(f"moe_token_dispatcher_type={dispatcher!r} is not supported")
        if not self.layer.moe_use_fusion_node:
            raise NotCoveredError("moe_use_fusion_node=False is not supported")
        check_unset(self.layer, ["use_hybrid_ep_backend"])
        super().check(arguments)


@contextmanager
def _assigned(owner: object, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for the body, and then restores or removes it."""
    was_set, before = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_set:
            setattr(owner, name, before)
        else:
            delattr(owner, name)
