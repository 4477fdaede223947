"""Balancing: the experts' load, the selection bias and the router's losses."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from ._math import log_scores


def count_load(expert_ids: ndarray, num_experts: int) -> ndarray:
    """What `ops.count_load_` adds."""
    has_expert = (expert_ids >= 0) & (expert_ids < num_experts)
    return np.bincount(expert_ids[has_expert], minlength=num_experts).astype(np.int64)


def balance_bias(selection_bias: ndarray, load: ndarray, rate: float) -> ndarray:
    """What `ops.balance_bias_` leaves in `selection_bias`."""
    return selection_bias.astype(np.float64) + rate * np.sign(load.sum() - len(load) * load)


def _real_tokens(logits: ndarray, expert_ids: ndarray | None, mask: ndarray | None) -> ndarray:
    tokens = logits.shape[:-1]
    real = np.ones(tokens, bool) if mask is None else mask.reshape(tokens) != 0
    if expert_ids is None:
        return real
    return real & ((expert_ids >= 0) & (expert_ids < logits.shape[-1])).any(axis=-1)


def _log_sum_exp(x: ndarray) -> ndarray:
    return np.logaddexp.reduce(x, axis=-1, keepdims=True)


def load_balance_loss(
    logits: ndarray, expert_ids: ndarray, *, scoring: str = "softmax", mask: ndarray | None = None
) -> float:
    real, experts = _real_tokens(logits, expert_ids, mask), logits.shape[-1]
    if not real.any():
        return 0.0
    kept = logits[real].astype(np.float64)
    logarithms = log_scores(kept, scoring)
    probabilities = np.exp(logarithms - _log_sum_exp(logarithms))
    pairs_per_token = count_load(expert_ids[real], experts) / len(kept)
    return float(experts * probabilities.mean(axis=0) @ pairs_per_token)


def sequence_loss(
    logits: ndarray, expert_ids: ndarray, *, scoring: str = "softmax", mask: ndarray | None = None
) -> float:
    real = _real_tokens(logits, expert_ids, mask)
    losses = [
        load_balance_loss(logits[index], expert_ids[index], scoring=scoring, mask=real[index])
        for index in np.ndindex(logits.shape[:-2])
        if real[index].any()
    ]
    return float(np.mean(losses)) / expert_ids.shape[-1] if losses else 0.0


def z_loss(logits: ndarray, *, mask: ndarray | None = None) -> float:
    kept = logits[_real_tokens(logits, None, mask)].astype(np.float64)
    return float(np.mean(_log_sum_exp(kept) ** 2)) if len(kept) else 0.0


def router_loss(
    logits: ndarray,
    expert_ids: ndarray | None = None,
    *,
    balance: float = 0.0,
    sequence: float = 0.0,
    z: float = 0.0,
    scoring: str = "softmax",
    mask: ndarray | None = None,
) -> float:
    real = _real_tokens(logits, expert_ids, mask)
    loss = z * z_loss(logits, mask=real) if z else 0.0
    if expert_ids is not None:
        loss += balance * load_balance_loss(logits, expert_ids, scoring=scoring, mask=real)
        loss += sequence * sequence_loss(logits, expert_ids, scoring=scoring, mask=real)
    return loss
