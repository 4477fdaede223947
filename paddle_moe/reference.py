"""The maths in plain NumPy float64: the specification that the tests hold every op to.

Arguments are arrays, named and shaped as in `paddle_moe.ops`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np
from numpy import ndarray

from ._reference_balance import *  # noqa: F403
from ._reference_quantized import *  # noqa: F403

_erf = np.vectorize(math.erf, otypes=[np.float64])


def _wide(array: ndarray) -> ndarray:
    return np.asarray(array, dtype=np.float64)


def _sigmoid(x: ndarray) -> ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _softmax(x: ndarray) -> ndarray:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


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
    scores = _sigmoid(logits) if scoring == "sigmoid" else _softmax(logits)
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
        weights[mask == 0], expert_ids[mask == 0] = 0, -1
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


def _capacity(factor: float, pairs: int, experts: int) -> int:
    """In decimal, so that a factor of 1.1 means 11/10 and not the float just above it."""
    return math.ceil(Fraction(str(factor)) * pairs / experts)


def within_capacity(expert_ids: ndarray, experts: int, capacity_factor: float | None) -> ndarray:
    """The ids, with −1 for each pair past its expert's first ⌈factor · T·K / E⌉."""
    if capacity_factor is None:
        return expert_ids
    capacity = _capacity(capacity_factor, expert_ids.size, experts)
    return np.where(_plan(expert_ids, experts)[2] < capacity, expert_ids, -1)


def fused_experts(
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
) -> ndarray:
    expert_ids = within_capacity(expert_ids, len(w_in), capacity_factor)
    return _experts(x, expert_ids, weights, (w_in, w_out), (b_in, b_out), activation)


def _experts(
    x: ndarray,
    expert_ids: ndarray,
    weights: ndarray,
    matrices: tuple[ndarray, ndarray],
    biases: tuple[ndarray | None, ndarray | None],
    activation: str | None,
    rounded: Callable[[ndarray], ndarray] = np.asarray,
) -> ndarray:
    """Each product's input passes through `rounded`."""
    y = np.zeros(x.shape)
    for e in np.intersect1d(expert_ids, np.arange(len(matrices[0]))):
        tokens, choices = np.nonzero(expert_ids == e)
        b_in, b_out = (None if bias is None else bias[e] for bias in biases)
        inner = activate(_linear(rounded(x[tokens]), matrices[0][e], b_in), activation)
        rows = _linear(rounded(inner), matrices[1][e], b_out)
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


def _weighted_sum(rows: ndarray, slots: ndarray, weights: ndarray) -> ndarray:
    y = np.zeros((len(slots), rows.shape[-1]))
    tokens, choices = np.nonzero(slots >= 0)
    np.add.at(
        y, tokens, _wide(weights[tokens, choices, None]) * _wide(rows[slots[tokens, choices]])
    )
    return y


def _copy_rows(x: ndarray, slots: ndarray, count: int) -> ndarray:
    """Rows of no pair are zero, also where the ops leave them unspecified."""
    rows = np.zeros((count, x.shape[1]), x.dtype)
    rows[slots[slots >= 0]] = x[np.nonzero(slots >= 0)[0]]
    return rows


def _plan(expert_ids: ndarray, experts: int) -> tuple[ndarray, ndarray, ndarray]:
    """Each expert's count; each pair's row, and its position within its expert, or −1."""
    ids = expert_ids.ravel()
    kept = np.flatnonzero((ids >= 0) & (ids < experts))
    order = kept[np.argsort(ids[kept], kind="stable")]
    counts = np.bincount(ids[kept], minlength=experts).astype(np.int32)
    rows, positions = np.full((2, ids.size), -1, np.int32)
    rows[order] = np.arange(len(order))
    positions[order] = rows[order] - (np.cumsum(counts) - counts)[ids[order]]
    return counts, rows.reshape(expert_ids.shape), positions.reshape(expert_ids.shape)


def permute(
    input_act: ndarray, indices: ndarray, num_out_tokens: int | None = None
) -> tuple[ndarray, ndarray]:
    _, slots, _ = _plan(indices[:, None] if indices.ndim == 1 else indices, 4096)
    count = num_out_tokens if num_out_tokens and num_out_tokens > 0 else slots.size
    slots[slots >= count] = -1
    return _copy_rows(input_act, slots, count), slots.T.ravel()


def unpermute(
    input_act: ndarray, row_id_map: ndarray, probs: ndarray | None = None, top_k: int = 1
) -> ndarray:
    """Without probs, this is also the gradient of `permute`."""
    if probs is None:
        probs = np.ones((len(row_id_map) // top_k, top_k))
    return _weighted_sum(input_act, row_id_map.reshape(probs.T.shape).T, probs)


def unpermute_backward(
    dy: ndarray, input_act: ndarray, row_id_map: ndarray, probs: ndarray
) -> tuple[ndarray, ndarray]:
    """The gradients of input_act and of probs."""
    slots = row_id_map.reshape(probs.T.shape).T
    kept = tokens, _ = np.nonzero(slots >= 0)
    d_rows, d_probs = np.zeros(input_act.shape), np.zeros(probs.shape)
    d_rows[slots[kept]] = _wide(probs[kept])[:, None] * _wide(dy[tokens])
    d_probs[kept] = (_wide(dy[tokens]) * _wide(input_act[slots[kept]])).sum(axis=1)
    return d_rows, d_probs


def top_k_gating(
    logits: ndarray, top_k: int, mask: ndarray | None = None
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    scores, assignments = route(logits, top_k, mask=mask)
    counts, _, offsets = _plan(assignments, logits.shape[1])
    return counts, scores, assignments, offsets


def moe_scatter(
    activations: ndarray, expert_counts: ndarray, assignments: ndarray, offsets: ndarray
) -> tuple[ndarray, ndarray, ndarray]:
    ends = np.cumsum(expert_counts, dtype=np.int64)
    kept = (assignments >= 0) & (assignments < len(ends))
    slots = np.full(assignments.shape, -1, np.int32)
    slots[kept] = (ends - expert_counts)[assignments[kept]] + offsets[kept]
    return _copy_rows(activations, slots, slots.size), ends, slots


def moe_gather(
    moe_output: ndarray, scores: ndarray, mapped_slots: ndarray, normalize_scores: bool = False
) -> ndarray:
    kept = np.where(mapped_slots >= 0, _wide(scores), 0).sum(axis=1, keepdims=True)
    divisor = np.where(normalize_scores & (kept > 0), kept, 1)
    return _weighted_sum(moe_output, mapped_slots, scores) / divisor


def _masked_slots(positions: ndarray, expert_ids: ndarray, experts: int, capacity: int) -> ndarray:
    kept = (positions >= 0) & (expert_ids >= 0) & (expert_ids < experts)
    return np.where(kept, expert_ids * capacity + positions, -1)


def moe_deepgemm_permute(
    x: ndarray, topk_idx: ndarray, num_experts: int, max_tokens_per_expert: int
) -> tuple[ndarray, ndarray, ndarray]:
    capacity = max_tokens_per_expert
    counts, _, positions = _plan(topk_idx, num_experts)
    positions[positions >= capacity] = -1
    slots = _masked_slots(positions, topk_idx, num_experts, capacity)
    rows = _copy_rows(x, slots, num_experts * capacity)
    return rows.reshape(num_experts, capacity, x.shape[1]), np.minimum(counts, capacity), positions


def masked_grouped_gemm(
    x: ndarray,
    w: ndarray,
    counts: ndarray,
    trans_b: bool = False,
    *,
    bias: ndarray | None = None,
    activation: str | None = None,
) -> ndarray:
    used = np.arange(x.shape[1]) < np.asarray(counts)[:, None]
    rows = grouped_gemm(x[used], w, counts, trans_b, bias, activation)
    y = np.zeros((*used.shape, rows.shape[1]))
    y[used] = rows
    return y


def moe_deepgemm_depermute(
    ffn_out: ndarray, permute_indices_per_token: ndarray, topk_idx: ndarray, topk_weights: ndarray
) -> ndarray:
    experts, capacity, hidden = ffn_out.shape
    slots = _masked_slots(permute_indices_per_token, topk_idx, experts, capacity)
    return _weighted_sum(ffn_out.reshape(-1, hidden), slots, topk_weights)


def expert_choice_route(
    gate: ndarray, capacity: int, mask: ndarray | None = None
) -> tuple[ndarray, ndarray]:
    p = _softmax(_wide(gate))
    if mask is not None:
        p[mask == 0] = -1
    p = np.pad(p.transpose(0, 2, 1), [(0, 0), (0, 0), (0, capacity)], constant_values=-1)
    token_ids = _best_first(p, capacity).astype(np.int32)
    weights = np.take_along_axis(p, token_ids, axis=2)
    return np.maximum(weights, 0), np.where(weights < 0, -1, token_ids)


def _choosing_experts(
    gate: ndarray, capacity: int | None, capacity_factor: float | None, mask: ndarray | None
) -> ndarray:
    """Expert ids shaped like the gate: e where expert e takes the token, else −1."""
    _, length, experts = gate.shape
    if capacity_factor is not None:
        capacity = _capacity(capacity_factor, length, experts)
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
    activation: str | None = "swiglu",
    capacity: int | None = None,
    capacity_factor: float | None = None,
    mask: ndarray | None = None,
    residual: bool = False,
) -> ndarray:
    sequences, length, _ = gate.shape
    expert_ids = _choosing_experts(gate, capacity, capacity_factor, mask)
    flat = [
        a.reshape(sequences * length, a.shape[2]) for a in (x, expert_ids, _softmax(_wide(gate)))
    ]
    y = fused_experts(flat[0], flat[1], flat[2], w_in, w_out, b_in, b_out, activation).reshape(
        x.shape
    )
    return y + _wide(x) if residual else y
