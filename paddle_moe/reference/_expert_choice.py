"""Expert choice: each expert picks its tokens."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from ._activations import ActivationLike
from ._experts import fused_experts, fused_experts_grad
from ._math import (
    Gradients,
    as_matrix,
    best_first,
    softmax,
    softmax_grad,
    wide,
)
from ._rows import capacity_of


def expert_choice_route(
    gate: ndarray, capacity: int, mask: ndarray | None = None
) -> tuple[ndarray, ndarray]:
    p = softmax(wide(gate))
    if mask is not None:
        p[mask == 0] = -1
    p = np.pad(p.transpose(0, 2, 1), [(0, 0), (0, 0), (0, capacity)], constant_values=-1)
    token_ids = best_first(p, capacity).astype(np.int32)
    weights = np.take_along_axis(p, token_ids, axis=2)
    return np.maximum(weights, 0), np.where(weights < 0, -1, token_ids)


def expert_choice_route_grad(
    d_weights: ndarray, gate: ndarray, capacity: int, mask: ndarray | None = None
) -> Gradients:
    _, token_ids = expert_choice_route(gate, capacity, mask)
    taken = sequence, expert, _ = np.nonzero(token_ids >= 0)
    dp = np.zeros(gate.shape)
    dp[sequence, token_ids[taken], expert] = d_weights[taken]
    return {"gate": softmax_grad(dp, softmax(wide(gate)))}


def _choosing_experts(
    gate: ndarray, capacity: int | None, capacity_factor: float | None, mask: ndarray | None
) -> ndarray:
    """Expert ids shaped like the gate: e where expert e takes the token, else −1."""
    _, length, experts = gate.shape
    if capacity_factor is not None:
        capacity = capacity_of(capacity_factor, length, experts)
    _, token_ids = expert_choice_route(gate, length // 16 if capacity is None else capacity, mask)
    expert_ids = np.full(gate.shape, -1)
    taken = sequence, expert, _ = np.nonzero(token_ids >= 0)
    expert_ids[sequence, token_ids[taken], expert] = expert
    return expert_ids


def expert_choice(
    x: ndarray,
    gate: ndarray,
    w_in: ndarray,
    w_out: ndarray,
    b_in: ndarray | None = None,
    b_out: ndarray | None = None,
    *,
    activation: ActivationLike = "swiglu",
    capacity: int | None = None,
    capacity_factor: float | None = None,
    mask: ndarray | None = None,
    residual: bool = False,
) -> ndarray:
    sequences, length, _ = gate.shape
    expert_ids = _choosing_experts(gate, capacity, capacity_factor, mask)
    flat = [a.reshape(sequences * length, a.shape[2]) for a in (x, expert_ids, softmax(wide(gate)))]
    y = fused_experts(flat[0], flat[1], flat[2], w_in, w_out, b_in, b_out, activation).reshape(
        x.shape
    )
    return y + wide(x) if residual else y


def expert_choice_grad(
    dy: ndarray,
    x: ndarray,
    gate: ndarray,
    w_in: ndarray,
    w_out: ndarray,
    b_in: ndarray | None = None,
    b_out: ndarray | None = None,
    *,
    activation: ActivationLike = "swiglu",
    capacity: int | None = None,
    capacity_factor: float | None = None,
    mask: ndarray | None = None,
    residual: bool = False,
) -> Gradients:
    expert_ids, p = _choosing_experts(gate, capacity, capacity_factor, mask), softmax(wide(gate))
    d_rows, rows, ids, weights = map(as_matrix, (dy, x, expert_ids, p))
    gradients = fused_experts_grad(d_rows, rows, ids, weights, w_in, w_out, b_in, b_out, activation)
    gradients["gate"] = softmax_grad(gradients.pop("weights").reshape(p.shape), p)
    gradients["x"] = gradients["x"].reshape(x.shape) + (wide(dy) if residual else 0)
    return gradients
