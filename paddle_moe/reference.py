"""The maths in plain NumPy float64: the specification that the tests hold every op to.

Arguments are arrays, named and shaped as in `paddle_moe.ops`, with tokens on one axis.
"""

from __future__ import annotations

import math

import numpy as np
from numpy import ndarray

_erf = np.vectorize(math.erf, otypes=[np.float64])


def _wide(array: ndarray) -> ndarray:
    return np.asarray(array, dtype=np.float64)


def _sigmoid(x: ndarray) -> ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _gelu(x: ndarray) -> ndarray:
    return 0.5 * x * (1 + _erf(x / math.sqrt(2)))


def activate(z: ndarray, activation: str | None) -> ndarray:
    """A gated activation reads the first half of the last axis as the gate, the second as up."""
    gate, up = np.array_split(z, 2, axis=-1)
    match activation:
        case None:
            return z
        case "swiglu":
            return gate * _sigmoid(gate) * up
        case "geglu":
            return _gelu(gate) * up
        case "clamped_swiglu":
            gate = np.minimum(gate, 7)
            return gate * _sigmoid(1.702 * gate) * (np.clip(up, -7, 7) + 1)
        case "gelu":
            return _gelu(z)
        case "gelu_tanh":
            return 0.5 * z * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))
        case "relu":
            return np.maximum(z, 0)
        case "silu":
            return z * _sigmoid(z)
    raise ValueError(f"unknown activation {activation!r}")


def _linear(x: ndarray, w: ndarray, bias: ndarray | None = None) -> ndarray:
    return _wide(x) @ _wide(w) + (0 if bias is None else _wide(bias))


def _best_first(scores: ndarray, count: int) -> ndarray:
    return np.argsort(-scores, axis=-1, kind="stable")[..., :count]


def router_gemm(
    hidden_states: ndarray, router_weights: ndarray, *, bias: ndarray | None = None
) -> ndarray:
    return _linear(hidden_states, router_weights.T, bias)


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
) -> tuple[ndarray, ndarray]:
    logits = _wide(logits)
    tokens, experts = logits.shape
    if scoring == "sigmoid":
        scores = _sigmoid(logits)
    else:
        scores = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores /= scores.sum(axis=1, keepdims=True)
    biased = scores + (0 if selection_bias is None else _wide(selection_bias))

    groups = np.sort(biased.reshape(tokens, num_groups, experts // num_groups), axis=2)
    ratings = groups[:, :, -2:].sum(axis=2) if group_score == "top2" else groups[:, :, -1]
    kept = np.zeros((tokens, num_groups), bool)
    np.put_along_axis(kept, _best_first(ratings, top_groups), True, axis=1)
    kept = kept.repeat(experts // num_groups, axis=1)

    # Unbiased scores are in the order of their logits, even where float64 rounds them to a tie.
    order = logits if selection_bias is None else biased
    expert_ids = _best_first(np.where(kept, order, -np.inf), top_k).astype(np.int32)
    weights = np.take_along_axis(scores, expert_ids, axis=1)
    if renormalize:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20
    weights *= scale
    if mask is not None:
        weights[~mask], expert_ids[~mask] = 0, -1
    return weights, expert_ids


def grouped_gemm(
    x: ndarray,
    w: ndarray,
    counts: ndarray,
    trans_b: bool = False,
    bias: ndarray | None = None,
    activation: str | None = None,
) -> ndarray:
    w = w.transpose(0, 2, 1) if trans_b else w
    segments = [
        _linear(x[end - count : end], w[e], None if bias is None else bias[e])
        for e, (count, end) in enumerate(zip(counts, np.cumsum(counts), strict=True))
    ]
    y = activate(np.concatenate(segments), activation)
    return np.pad(y, [(0, len(x) - len(y)), (0, 0)])


def fused_experts(
    x: ndarray,
    expert_ids: ndarray,
    weights: ndarray,
    w_in: ndarray,
    w_out: ndarray,
    b_in: ndarray | None = None,
    b_out: ndarray | None = None,
    activation: str | None = "swiglu",
) -> ndarray:
    y = np.zeros(x.shape)
    for e in np.intersect1d(expert_ids, np.arange(len(w_in))):
        tokens, choices = np.nonzero(expert_ids == e)
        inner = activate(_linear(x[tokens], w_in[e], None if b_in is None else b_in[e]), activation)
        rows = _linear(inner, w_out[e], None if b_out is None else b_out[e])
        np.add.at(y, tokens, _wide(weights[tokens, choices, None]) * rows)
    return y


def shared_expert(
    x: ndarray,
    w_in: ndarray,
    w_out: ndarray,
    *,
    gate: ndarray | None = None,
    add_to: ndarray | None = None,
    activation: str | None = "swiglu",
) -> ndarray:
    y = _linear(activate(_linear(x, w_in), activation), w_out)
    if gate is not None:
        y *= _sigmoid(_linear(x, gate.T))
    return y if add_to is None else y + _wide(add_to)
