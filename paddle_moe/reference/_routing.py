"""The router: logits, and each token's choice of experts."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray

from ._math import (
    Gradients,
    as_matrix,
    best_first,
    linear,
    log_scores,
    sigmoid,
    softmax,
    softmax_grad,
    wide,
)
from ._rows import plan


def router_gemm(
    hidden_states: ndarray, router_weights: ndarray, *, bias: ndarray | None = None
) -> ndarray:
    return linear(hidden_states, router_weights.T, bias)


def router_gemm_grad(
    dy: ndarray, hidden_states: ndarray, router_weights: ndarray, *, bias: ndarray | None = None
) -> Gradients:
    rows = wide(as_matrix(dy))
    gradients = {
        "hidden_states": linear(dy, router_weights),
        "router_weights": linear(rows.T, as_matrix(hidden_states)),
    }
    return gradients if bias is None else {**gradients, "bias": rows.sum(axis=0)}


def _scores(logits: ndarray, scoring: str) -> ndarray:
    return softmax(logits) if scoring == "softmax" else np.exp(log_scores(logits, scoring))


def route(
    logits: ndarray,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = False,
    selection_bias: ndarray | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    group_score: str = "top2",
    scale: float = 1.0,
    mask: ndarray | None = None,
    *,
    expert_ids: ndarray | None = None,
) -> tuple[ndarray, ndarray]:
    logits = wide(logits)
    tokens, experts = logits.shape
    scores = _scores(logits, scoring)
    biased = scores + (0 if selection_bias is None else wide(selection_bias))

    groups = np.sort(biased.reshape(tokens, num_groups, experts // num_groups), axis=2)
    ratings = groups[:, :, -2:].sum(axis=2) if group_score == "top2" else groups[:, :, -1]
    kept = np.zeros((tokens, num_groups), bool)
    np.put_along_axis(kept, best_first(ratings, top_groups), True, axis=1)
    kept = kept.repeat(experts // num_groups, axis=1)

    # Unbiased scores are in the order of their logits, even where float64 rounds them to a tie.
    order = logits if selection_bias is None else biased
    if expert_ids is None:
        expert_ids = best_first(np.where(kept, order, -np.inf), top_k)
    expert_ids = np.where((expert_ids >= 0) & (expert_ids < experts), expert_ids, -1).astype(
        np.int32
    )
    weights = np.where(expert_ids >= 0, np.take_along_axis(scores, expert_ids, axis=1), 0)
    if renormalize:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20
    weights *= scale
    if mask is not None:
        weights[mask == 0], expert_ids[mask == 0] = 0, -1
    return weights, expert_ids


def route_grad(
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
    logits = wide(logits)
    _, expert_ids = route(logits, top_k, scoring, **selection)
    routed = (expert_ids >= 0).any(axis=1)
    kept, expert_ids, d_chosen = logits[routed], expert_ids[routed], wide(d_weights[routed])
    scores, has_expert = _scores(kept, scoring), expert_ids >= 0
    if renormalize:
        chosen = np.take_along_axis(scores, expert_ids, axis=1) * has_expert
        total = chosen.sum(axis=1, keepdims=True) + 1e-20
        d_chosen = (d_chosen - (d_chosen * chosen / total).sum(axis=1, keepdims=True)) / total
    d_scores, d_logits = np.zeros(scores.shape), np.zeros(logits.shape)
    np.add.at(d_scores, (np.arange(len(kept))[:, None], expert_ids), scale * d_chosen * has_expert)
    if scoring == "softmax":
        d_logits[routed] = softmax_grad(d_scores, scores)
    elif scoring == "sigmoid":
        d_logits[routed] = d_scores * scores * sigmoid(-kept)
    else:
        d_logits[routed] = d_scores * sigmoid(kept) / np.maximum(2 * scores, 1e-300)
    return {"logits": d_logits}


def top_k_gating(
    logits: ndarray, top_k: int, mask: ndarray | None = None
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    scores, assignments = route(logits, top_k, mask=mask)
    counts, _, offsets = plan(assignments, logits.shape[1])
    return counts, scores, assignments, offsets


def top_k_gating_grad(
    d_scores: ndarray, logits: ndarray, top_k: int, mask: ndarray | None = None
) -> Gradients:
    return route_grad(d_scores, logits, top_k, mask=mask)
