"""The gradients of `paddle_moe.reference`, by the chain rule in plain NumPy float64.

A function takes the gradient of its namesake's floating-point result, then that namesake's
arguments. It returns the gradient of each differentiable argument that was given, by name.
Which experts or tokens win a choice is held fixed.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy import ndarray

from . import reference
from .reference import (
    _choosing_experts,
    _erf,
    _linear,
    _masked_slots,
    _sigmoid,
    _softmax,
    _wide,
    within_capacity,
)

Gradients = dict[str, ndarray]

_EXPERTS_STATE = ("w_in", "w_out", "b_in", "b_out")


def _silu_slope(x: ndarray) -> ndarray:
    return _sigmoid(x) * (1 + x * _sigmoid(-x))


def _gelu_slope(x: ndarray) -> ndarray:
    return 0.5 * (1 + _erf(x / math.sqrt(2))) + x * np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)


def _gelu_tanh_slope(x: ndarray) -> ndarray:
    factor = math.sqrt(2 / math.pi)
    tanh = np.tanh(factor * (x + 0.044715 * x**3))
    return 0.5 * (1 + tanh) + 0.5 * x * (1 - tanh**2) * factor * (1 + 3 * 0.044715 * x**2)


def _through_activation(da: ndarray, z: ndarray, activation: str | None) -> ndarray:
    gate, up = np.array_split(z, 2, axis=-1)
    match activation:
        case None:
            return da
        case "gelu":
            return da * _gelu_slope(z)
        case "gelu_tanh":
            return da * _gelu_tanh_slope(z)
        case "relu":
            return da * (z > 0)
        case "silu":
            return da * _silu_slope(z)
        case "swiglu":
            by_gate, by_up = _silu_slope(gate) * up, reference.activate(gate, "silu")
        case "geglu":
            by_gate, by_up = _gelu_slope(gate) * up, reference.activate(gate, "gelu")
        case "clamped_swiglu":
            low = np.minimum(gate, 7)
            by_gate = (gate <= 7) * _silu_slope(1.702 * low) * (np.clip(up, -7, 7) + 1)
            by_up = (np.abs(up) <= 7) * low * _sigmoid(1.702 * low)
        case _:
            raise ValueError(f"unknown activation {activation!r}")
    return np.concatenate([da * by_gate, da * by_up], axis=-1)


def _through_softmax(dp: ndarray, p: ndarray) -> ndarray:
    return p * (dp - (dp * p).sum(axis=-1, keepdims=True))


def _zeros_like(**arrays: ndarray | None) -> Gradients:
    return {name: np.zeros(array.shape) for name, array in arrays.items() if array is not None}


def _as_matrix(array: ndarray) -> ndarray:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _prefixed(prefix: str, gradients: Gradients) -> Gradients:
    return {f"{prefix}.{name}": gradient for name, gradient in gradients.items()}


def router_gemm(
    dy: ndarray, hidden_states: ndarray, router_weights: ndarray, *, bias: ndarray | None = None
) -> Gradients:
    rows = _wide(_as_matrix(dy))
    gradients = {
        "hidden_states": _linear(dy, router_weights),
        "router_weights": _linear(rows.T, _as_matrix(hidden_states)),
    }
    return gradients if bias is None else {**gradients, "bias": rows.sum(axis=0)}


def route(
    d_weights: ndarray,
    logits: ndarray,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = False,
    *,
    scale: float = 1.0,
    **selection: Any,
) -> Gradients:
    """`selection` holds the arguments of `reference.route` that only decide who wins."""
    logits = _wide(logits)
    _, expert_ids = reference.route(logits, top_k, scoring, **selection)
    routed = expert_ids[:, 0] >= 0
    kept, expert_ids, d_chosen = logits[routed], expert_ids[routed], _wide(d_weights[routed])
    scores = _sigmoid(kept) if scoring == "sigmoid" else _softmax(kept)
    if renormalize:
        chosen = np.take_along_axis(scores, expert_ids, axis=1)
        total = chosen.sum(axis=1, keepdims=True) + 1e-20
        d_chosen = (d_chosen - (d_chosen * chosen / total).sum(axis=1, keepdims=True)) / total
    d_scores, d_logits = np.zeros(scores.shape), np.zeros(logits.shape)
    np.put_along_axis(d_scores, expert_ids, scale * d_chosen, axis=1)
    if scoring == "sigmoid":
        d_logits[routed] = d_scores * scores * _sigmoid(-kept)
    else:
        d_logits[routed] = _through_softmax(d_scores, scores)
    return {"logits": d_logits}


def top_k_gating(
    d_scores: ndarray, logits: ndarray, top_k: int, mask: ndarray | None = None
) -> Gradients:
    return route(d_scores, logits, top_k, mask=mask)


def grouped_gemm(
    dy: ndarray,
    x: ndarray,
    w: ndarray,
    counts: ndarray,
    trans_b: bool = False,
    bias: ndarray | None = None,
    activation: str | None = None,
) -> Gradients:
    gradients = _zeros_like(x=x, w=w, bias=bias)
    for e, end in enumerate(np.cumsum(counts)):
        rows, matrix = slice(end - counts[e], end), w[e].T if trans_b else w[e]
        dz = _wide(dy[rows])
        if activation is not None:
            z = _linear(x[rows], matrix, None if bias is None else bias[e])
            dz = _through_activation(dz, z, activation)
        gradients["x"][rows] = _linear(dz, matrix.T)
        gradients["w"][e] = _linear(dz.T, x[rows]) if trans_b else _linear(x[rows].T, dz)
        if bias is not None:
            gradients["bias"][e] = dz.sum(axis=0)
    return gradients


def masked_grouped_gemm(
    dy: ndarray,
    x: ndarray,
    w: ndarray,
    counts: ndarray,
    trans_b: bool = False,
    *,
    bias: ndarray | None = None,
    activation: str | None = None,
) -> Gradients:
    used, dx = np.arange(x.shape[1]) < np.asarray(counts)[:, None], np.zeros(x.shape)
    gradients = grouped_gemm(dy[used], x[used], w, counts, trans_b, bias, activation)
    dx[used] = gradients["x"]
    return {**gradients, "x": dx}


def fused_experts(
    dy: ndarray,
    x: ndarray,
    expert_ids: ndarray,
    weights: ndarray,
    w_in: ndarray,
    w_out: ndarray,
    b_in: ndarray | None = None,
    b_out: ndarray | None = None,
    activation: str | None = "swiglu",
    *,
    capacity_factor: float | None = None,
    frozen_matrices: bool = False,
) -> Gradients:
    """`frozen_matrices` leaves out w_in and w_out, whose gradients fill gigabytes in a model."""
    expert_ids = within_capacity(expert_ids, len(w_in), capacity_factor)
    gradients = _zeros_like(x=x, weights=weights, b_in=b_in, b_out=b_out)
    if not frozen_matrices:
        gradients |= _zeros_like(w_in=w_in, w_out=w_out)
    for e in np.intersect1d(expert_ids, np.arange(len(w_in))):
        pairs = tokens, _ = np.nonzero(expert_ids == e)
        z = _linear(x[tokens], w_in[e], None if b_in is None else b_in[e])
        inner = reference.activate(z, activation)
        rows = _linear(inner, w_out[e], None if b_out is None else b_out[e])
        gradients["weights"][pairs] = (_wide(dy[tokens]) * rows).sum(axis=1)
        d_rows = _wide(weights[pairs])[:, None] * _wide(dy[tokens])
        dz = _through_activation(_linear(d_rows, w_out[e].T), z, activation)
        np.add.at(gradients["x"], tokens, _linear(dz, w_in[e].T))
        if not frozen_matrices:
            gradients["w_in"][e], gradients["w_out"][e] = _linear(x[tokens].T, dz), inner.T @ d_rows
        if b_in is not None:
            gradients["b_in"][e] = dz.sum(axis=0)
        if b_out is not None:
            gradients["b_out"][e] = d_rows.sum(axis=0)
    return gradients


def shared_expert(
    dy: ndarray,
    x: ndarray,
    w_in: ndarray,
    w_out: ndarray,
    *,
    gate: ndarray | None = None,
    add_to: ndarray | None = None,
    activation: str | None = "swiglu",
) -> Gradients:
    weights = np.ones((len(x), 1)) if gate is None else _sigmoid(_linear(x, gate.T))
    only_expert = np.zeros(weights.shape, int)
    routed = fused_experts(
        dy, x, only_expert, weights, w_in[None], w_out[None], activation=activation
    )
    gradients = {"x": routed["x"], "w_in": routed["w_in"][0], "w_out": routed["w_out"][0]}
    if gate is not None:
        scored = router_gemm(routed["weights"] * weights * (1 - weights), x, gate)
        gradients["x"] += scored["hidden_states"]
        gradients["gate"] = scored["router_weights"]
    return gradients if add_to is None else {**gradients, "add_to": _wide(dy)}


def _of_copy(d_rows: ndarray, slots: ndarray) -> ndarray:
    return reference.moe_gather(_as_matrix(d_rows), np.ones(slots.shape), slots)


def _of_sum(
    dy: ndarray, rows: ndarray, slots: ndarray, weights: ndarray
) -> tuple[ndarray, ndarray]:
    d_rows, d_weights = reference.unpermute_backward(dy, _as_matrix(rows), slots.T.ravel(), weights)
    return d_rows.reshape(rows.shape), d_weights


def moe_scatter(
    dy: ndarray,
    activations: ndarray,
    expert_counts: ndarray,
    assignments: ndarray,
    offsets: ndarray,
) -> Gradients:
    _, _, slots = reference.moe_scatter(activations, expert_counts, assignments, offsets)
    return {"activations": _of_copy(dy, slots)}


def moe_gather(
    dy: ndarray,
    moe_output: ndarray,
    scores: ndarray,
    mapped_slots: ndarray,
    normalize_scores: bool = False,
) -> Gradients:
    kept = mapped_slots >= 0
    total = np.where(kept, _wide(scores), 0).sum(axis=1, keepdims=True)
    normalized = normalize_scores & (total > 0)
    divisor = np.where(normalized, total, 1)
    weights = np.where(kept, _wide(scores), 0) / divisor
    d_rows, d_weights = _of_sum(dy, moe_output, mapped_slots, weights)
    through_total = normalized * (d_weights * weights).sum(axis=1, keepdims=True)
    return {"moe_output": d_rows, "scores": kept * (d_weights - through_total) / divisor}


def moe_deepgemm_permute(
    dy: ndarray, x: ndarray, topk_idx: ndarray, num_experts: int, max_tokens_per_expert: int
) -> Gradients:
    positions = reference.moe_deepgemm_permute(x, topk_idx, num_experts, max_tokens_per_expert)[2]
    return {"x": _of_copy(dy, _masked_slots(positions, topk_idx, *dy.shape[:2]))}


def moe_deepgemm_depermute(
    dy: ndarray,
    ffn_out: ndarray,
    permute_indices_per_token: ndarray,
    topk_idx: ndarray,
    topk_weights: ndarray,
) -> Gradients:
    slots = _masked_slots(permute_indices_per_token, topk_idx, *ffn_out.shape[:2])
    d_rows, d_weights = _of_sum(dy, ffn_out, slots, topk_weights)
    return {"ffn_out": d_rows, "topk_weights": d_weights}


def expert_choice_route(
    d_weights: ndarray, gate: ndarray, capacity: int, mask: ndarray | None = None
) -> Gradients:
    _, token_ids = reference.expert_choice_route(gate, capacity, mask)
    taken = sequence, expert, _ = np.nonzero(token_ids >= 0)
    dp = np.zeros(gate.shape)
    dp[sequence, token_ids[taken], expert] = d_weights[taken]
    return {"gate": _through_softmax(dp, _softmax(_wide(gate)))}


def expert_choice(
    dy: ndarray,
    x: ndarray,
    gate: ndarray,
    w_in: ndarray,
    w_out: ndarray,
    b_in: ndarray | None = None,
    b_out: ndarray | None = None,
    *,
    activation: str | None = "swiglu",
    capacity: int | None = None,
    capacity_factor: float | None = None,
    mask: ndarray | None = None,
    residual: bool = False,
) -> Gradients:
    expert_ids, p = _choosing_experts(gate, capacity, capacity_factor, mask), _softmax(_wide(gate))
    d_rows, rows, ids, weights = map(_as_matrix, (dy, x, expert_ids, p))
    gradients = fused_experts(d_rows, rows, ids, weights, w_in, w_out, b_in, b_out, activation)
    gradients["gate"] = _through_softmax(gradients.pop("weights").reshape(p.shape), p)
    gradients["x"] = gradients["x"].reshape(x.shape) + (_wide(dy) if residual else 0)
    return gradients


def _with_router(
    gradients: Gradients, d_logits: ndarray, x: ndarray, state: Mapping[str, ndarray]
) -> Gradients:
    """A layer's gradients, from those of its experts' op and of its logits."""
    router = router_gemm(d_logits, x, state["router.weight"], bias=state.get("router.bias"))
    dx = gradients.pop("x") + router.pop("hidden_states")
    router["weight"] = router.pop("router_weights")
    return {"x": dx, **_prefixed("router", router), **_prefixed("experts", gradients)}


def _experts_state(state: Mapping[str, ndarray]) -> dict[str, Any]:
    return {name: state.get(f"experts.{name}") for name in _EXPERTS_STATE}


def moe_layer(
    dy: ndarray,
    x: ndarray,
    state: Mapping[str, ndarray],
    top_k: int,
    *,
    activation: str | None = "swiglu",
    capacity_factor: float | None = None,
    frozen_matrices: bool = False,
    **routing: Any,
) -> Gradients:
    """`MoELayer`, by the names of its state dict. `routing` holds options of `reference.route`."""
    d_rows, rows = _as_matrix(dy), _as_matrix(x)
    routing["selection_bias"] = state.get("router.selection_bias")
    if routing.get("mask") is not None:
        routing["mask"] = routing["mask"].ravel()
    logits = reference.router_gemm(rows, state["router.weight"], bias=state.get("router.bias"))
    weights, expert_ids = reference.route(logits, top_k, **routing)
    routed = fused_experts(
        d_rows,
        rows,
        expert_ids,
        weights,
        **_experts_state(state),
        activation=activation,
        capacity_factor=capacity_factor,
        frozen_matrices=frozen_matrices,
    )
    d_logits = route(routed.pop("weights"), logits, top_k, **routing)["logits"]
    gradients = _with_router(routed, d_logits, rows, state)
    if "shared_expert.w_in" in state:
        w_in, w_out = state["shared_expert.w_in"], state["shared_expert.w_out"]
        gate = state.get("shared_expert.gate")
        shared = shared_expert(d_rows, rows, w_in, w_out, gate=gate, activation=activation)
        gradients["x"] += shared.pop("x")
        gradients |= _prefixed("shared_expert", shared)
    return {**gradients, "x": gradients["x"].reshape(x.shape)}


def expert_choice_layer(
    dy: ndarray,
    x: ndarray,
    state: Mapping[str, ndarray],
    capacity_factor: float = 2.0,
    **options: Any,
) -> Gradients:
    """`ExpertChoiceLayer`, by the names of its state dict. `options` are activation and mask."""
    gate = reference.router_gemm(x, state["router.weight"])
    routed = expert_choice(
        dy, x, gate, **_experts_state(state), capacity_factor=capacity_factor, **options
    )
    return _with_router(routed, routed.pop("gate"), x, state)


def fused_ec_moe_layer(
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
    gradients = expert_choice(dy, x, gate, **arrays, activation=act_type, residual=True, **options)
    return {names.get(name, name): gradient for name, gradient in gradients.items()}
