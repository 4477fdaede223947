"""The plan, and the ops that copy tokens to rows and sum rows back into tokens."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np
from numpy import ndarray

from ._math import (
    Gradients,
    as_matrix,
    wide,
)


def plan(expert_ids: ndarray, experts: int) -> tuple[ndarray, ndarray, ndarray]:
    """Each expert's count; each pair's row, and its position within its expert, or −1."""
    ids = expert_ids.ravel()
    kept = np.flatnonzero((ids >= 0) & (ids < experts))
    order = kept[np.argsort(ids[kept], kind="stable")]
    counts = np.bincount(ids[kept], minlength=experts).astype(np.int32)
    rows, positions = np.full((2, ids.size), -1, np.int32)
    rows[order] = np.arange(len(order))
    positions[order] = rows[order] - (np.cumsum(counts) - counts)[ids[order]]
    return counts, rows.reshape(expert_ids.shape), positions.reshape(expert_ids.shape)


def capacity_of(factor: float, pairs: int, experts: int) -> int:
    """In decimal, so that a factor of 1.1 means 11/10 and not the float just above it."""
    return math.ceil(Fraction(str(factor)) * pairs / experts)


def within_capacity(expert_ids: ndarray, experts: int, capacity_factor: float | None) -> ndarray:
    """The ids, with −1 for each pair past its expert's first ⌈factor · T·K / E⌉."""
    if capacity_factor is None:
        return expert_ids
    capacity = capacity_of(capacity_factor, expert_ids.size, experts)
    return np.where(plan(expert_ids, experts)[2] < capacity, expert_ids, -1)


def _copy_rows(x: ndarray, slots: ndarray, count: int) -> ndarray:
    """Rows of no pair are zero, also where the ops leave them unspecified."""
    rows = np.zeros((count, x.shape[1]), x.dtype)
    rows[slots[slots >= 0]] = x[np.nonzero(slots >= 0)[0]]
    return rows


def _copy_rows_grad(d_rows: ndarray, slots: ndarray) -> ndarray:
    return moe_gather(as_matrix(d_rows), np.ones(slots.shape), slots)


def _weighted_sum(rows: ndarray, slots: ndarray, weights: ndarray) -> ndarray:
    y = np.zeros((len(slots), rows.shape[-1]))
    tokens, choices = np.nonzero(slots >= 0)
    np.add.at(y, tokens, wide(weights[tokens, choices, None]) * wide(rows[slots[tokens, choices]]))
    return y


def _weighted_sum_grad(
    dy: ndarray, rows: ndarray, slots: ndarray, weights: ndarray
) -> tuple[ndarray, ndarray]:
    d_rows, d_weights = unpermute_backward(dy, as_matrix(rows), slots.T.ravel(), weights)
    return d_rows.reshape(rows.shape), d_weights


def permute(
    input_act: ndarray, indices: ndarray, num_out_tokens: int | None = None
) -> tuple[ndarray, ndarray]:
    _, slots, _ = plan(indices[:, None] if indices.ndim == 1 else indices, 4096)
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
    d_rows[slots[kept]] = wide(probs[kept])[:, None] * wide(dy[tokens])
    d_probs[kept] = (wide(dy[tokens]) * wide(input_act[slots[kept]])).sum(axis=1)
    return d_rows, d_probs


def moe_scatter(
    activations: ndarray, expert_counts: ndarray, assignments: ndarray, offsets: ndarray
) -> tuple[ndarray, ndarray, ndarray]:
    ends = np.cumsum(expert_counts, dtype=np.int64)
    kept = (assignments >= 0) & (assignments < len(ends))
    slots = np.full(assignments.shape, -1, np.int32)
    slots[kept] = (ends - expert_counts)[assignments[kept]] + offsets[kept]
    return _copy_rows(activations, slots, slots.size), ends, slots


def moe_scatter_grad(
    dy: ndarray,
    activations: ndarray,
    expert_counts: ndarray,
    assignments: ndarray,
    offsets: ndarray,
) -> Gradients:
    _, _, slots = moe_scatter(activations, expert_counts, assignments, offsets)
    return {"activations": _copy_rows_grad(dy, slots)}


def moe_gather(
    moe_output: ndarray, scores: ndarray, mapped_slots: ndarray, normalize_scores: bool = False
) -> ndarray:
    kept = np.where(mapped_slots >= 0, wide(scores), 0).sum(axis=1, keepdims=True)
    divisor = np.where(normalize_scores & (kept > 0), kept, 1)
    return _weighted_sum(moe_output, mapped_slots, scores) / divisor


def moe_gather_grad(
    dy: ndarray,
    moe_output: ndarray,
    scores: ndarray,
    mapped_slots: ndarray,
    normalize_scores: bool = False,
) -> Gradients:
    kept = mapped_slots >= 0
    total = np.where(kept, wide(scores), 0).sum(axis=1, keepdims=True)
    normalized = normalize_scores & (total > 0)
    divisor = np.where(normalized, total, 1)
    weights = np.where(kept, wide(scores), 0) / divisor
    d_rows, d_weights = _weighted_sum_grad(dy, moe_output, mapped_slots, weights)
    through_total = normalized * (d_weights * weights).sum(axis=1, keepdims=True)
    return {"moe_output": d_rows, "scores": kept * (d_weights - through_total) / divisor}


def _masked_slots(positions: ndarray, expert_ids: ndarray, experts: int, capacity: int) -> ndarray:
    kept = (positions >= 0) & (expert_ids >= 0) & (expert_ids < experts)
    return np.where(kept, expert_ids * capacity + positions, -1)


def moe_deepgemm_permute(
    x: ndarray, topk_idx: ndarray, num_experts: int, max_tokens_per_expert: int
) -> tuple[ndarray, ndarray, ndarray]:
    capacity = max_tokens_per_expert
    counts, _, positions = plan(topk_idx, num_experts)
    positions[positions >= capacity] = -1
    slots = _masked_slots(positions, topk_idx, num_experts, capacity)
    rows = _copy_rows(x, slots, num_experts * capacity)
    return rows.reshape(num_experts, capacity, x.shape[1]), np.minimum(counts, capacity), positions


def moe_deepgemm_permute_grad(
    dy: ndarray, x: ndarray, topk_idx: ndarray, num_experts: int, max_tokens_per_expert: int
) -> Gradients:
    positions = moe_deepgemm_permute(x, topk_idx, num_experts, max_tokens_per_expert)[2]
    return {"x": _copy_rows_grad(dy, _masked_slots(positions, topk_idx, *dy.shape[:2]))}


def moe_deepgemm_depermute(
    ffn_out: ndarray, permute_indices_per_token: ndarray, topk_idx: ndarray, topk_weights: ndarray
) -> ndarray:
    experts, capacity, hidden = ffn_out.shape
    slots = _masked_slots(permute_indices_per_token, topk_idx, experts, capacity)
    return _weighted_sum(ffn_out.reshape(-1, hidden), slots, topk_weights)


def moe_deepgemm_depermute_grad(
    dy: ndarray,
    ffn_out: ndarray,
    permute_indices_per_token: ndarray,
    topk_idx: ndarray,
    topk_weights: ndarray,
) -> Gradients:
    slots = _masked_slots(permute_indices_per_token, topk_idx, *ffn_out.shape[:2])
    d_rows, d_weights = _weighted_sum_grad(dy, ffn_out, slots, topk_weights)
    return {"ffn_out": d_rows, "topk_weights": d_weights}
