"""The gradients of whole layers, by the names in their state dicts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from numpy import ndarray

from ._activations import ActivationLike
from ._expert_choice import expert_choice_grad
from ._experts import fused_experts_grad, shared_expert_grad
from ._math import (
    Gradients,
    as_matrix,
)
from ._routing import route, route_grad, router_gemm, router_gemm_grad

_EXPERTS_STATE = ("w_in", "w_out", "b_in", "b_out")
_ADAPTERS = ("in_a", "in_b", "out_a", "out_b")


def _prefixed(prefix: str, gradients: Gradients) -> Gradients:
    return {f"{prefix}.{name}": gradient for name, gradient in gradients.items()}


def _with_router(
    gradients: Gradients, d_logits: ndarray, x: ndarray, state: Mapping[str, ndarray]
) -> Gradients:
    """A layer's gradients, from those of its experts' op and of its logits."""
    router = router_gemm_grad(d_logits, x, state["router.weight"], bias=state.get("router.bias"))
    dx = gradients.pop("x") + router.pop("hidden_states")
    router["weight"] = router.pop("router_weights")
    return {"x": dx, **_prefixed("router", router), **_prefixed("experts", gradients)}


def _experts_state(state: Mapping[str, ndarray]) -> dict[str, Any]:
    return {name: state.get(f"experts.{name}") for name in _EXPERTS_STATE}


def moe_layer_grad(
    dy: ndarray,
    x: ndarray,
    state: Mapping[str, ndarray],
    top_k: int,
    *,
    activation: ActivationLike = "swiglu",
    capacity_factor: float | None = None,
    weight_on_input: bool = False,
    lora_scale: float = 1.0,
    frozen_matrices: bool = False,
    **routing: Any,
) -> Gradients:
    """`MoELayer`, by the names of its state dict. `routing` holds options of `reference.route`.

    `lora_scale` is alpha / rank, if the state has adapters.
    """
    d_rows, rows = as_matrix(dy), as_matrix(x)
    routing["selection_bias"] = state.get("router.selection_bias")
    if routing.get("mask") is not None:
        routing["mask"] = routing["mask"].ravel()
    if routing.get("expert_ids") is not None:
        routing["expert_ids"] = as_matrix(routing["expert_ids"])
    logits = router_gemm(rows, state["router.weight"], bias=state.get("router.bias"))
    weights, expert_ids = route(logits, top_k, **routing)
    in_a, in_b, out_a, out_b = (state.get(f"experts.lora_{name}") for name in _ADAPTERS)
    routed = fused_experts_grad(
        d_rows,
        rows,
        expert_ids,
        weights,
        **_experts_state(state),
        activation=activation,
        capacity_factor=capacity_factor,
        weight_on_input=weight_on_input,
        lora=(in_a, in_b, out_a, out_b, lora_scale),
        frozen_matrices=frozen_matrices,
    )
    d_logits = route_grad(routed.pop("weights"), logits, top_k, **routing)["logits"]
    gradients = _with_router(routed, d_logits, rows, state)
    if "shared_expert.w_in" in state:
        w_in, w_out = state["shared_expert.w_in"], state["shared_expert.w_out"]
        gate = state.get("shared_expert.gate")
        shared = shared_expert_grad(d_rows, rows, w_in, w_out, gate=gate, activation=activation)
        gradients["x"] += shared.pop("x")
        gradients |= _prefixed("shared_expert", shared)
    return {**gradients, "x": gradients["x"].reshape(x.shape)}


def expert_choice_layer_grad(
    dy: ndarray,
    x: ndarray,
    state: Mapping[str, ndarray],
    capacity_factor: float = 2.0,
    **options: Any,
) -> Gradients:
    """`ExpertChoiceLayer`, by the names of its state dict. `options` are activation and mask."""
    gate = router_gemm(x, state["router.weight"])
    routed = expert_choice_grad(
        dy, x, gate, **_experts_state(state), capacity_factor=capacity_factor, **options
    )
    return _with_router(routed, routed.pop("gate"), x, state)


def fused_ec_moe_layer_grad(
    dy: ndarray,
    x: ndarray,
    gate: ndarray,
    state: Mapping[str, ndarray],
    act_type: str,
    **options: Any,
) -> Gradients:
    """`FusedEcMoe`, by the names of its state dict. `options` are capacity and mask."""
    stored = "bmm_weight0", "bmm_weight1", "bmm_bias0", "bmm_bias1"
    names = dict(zip(_EXPERTS_STATE, stored, strict=True))
    arrays: dict[str, Any] = {name: state.get(key) for name, key in names.items()}
    gradients = expert_choice_grad(
        dy, x, gate, **arrays, activation=act_type, residual=True, **options
    )
    return {names.get(name, name): gradient for name, gradient in gradients.items()}
