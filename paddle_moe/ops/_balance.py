"""Balancing the experts: the router's auxiliary losses, and each expert's load."""

from __future__ import annotations

from paddle import Tensor

from .._paddle.tracing import untraced
from ._dispatch import call_op


@untraced
def router_loss(
    logits: Tensor,
    expert_ids: Tensor | None = None,
    *,
    balance: float = 0.0,
    sequence: float = 0.0,
    z: float = 0.0,
    scoring: str = "softmax",
    mask: Tensor | None = None,
) -> Tensor:
    """balance · `load_balance_loss` + sequence · `sequence_loss` + z · `z_loss`, as one op.

    Returns a float32 scalar, which is 0 if every token is padding.

    Args:
        logits: [..., S, E], for sequences of S tokens.
        expert_ids: [..., S, K], from `route`. A token with no id in [0, E) is padding. Only the
            z-loss does without them.
        scoring: a token's probabilities are its scores, as in `route`, divided by their sum.
        mask: [..., S], false or 0 for padding.
    """
    inputs = {"logits": logits, "expert_ids": expert_ids, "mask": mask}
    settings = {"balance": balance, "sequence": sequence, "z": z, "scoring": scoring}
    loss, summary = call_op("router_loss", inputs, settings)
    summary.stop_gradient = True
    return loss


@untraced
def load_balance_loss(
    logits: Tensor, expert_ids: Tensor, *, scoring: str = "softmax", mask: Tensor | None = None
) -> Tensor:
    """E · Σₑ (mean probability of e) · (pairs of e per token): K if balanced. See `router_loss`."""
    return router_loss(logits, expert_ids, balance=1.0, scoring=scoring, mask=mask)


@untraced
def sequence_loss(
    logits: Tensor, expert_ids: Tensor, *, scoring: str = "softmax", mask: Tensor | None = None
) -> Tensor:
    """The mean over sequences of each one's `load_balance_loss` / K: 1 if balanced."""
    return router_loss(logits, expert_ids, sequence=1.0, scoring=scoring, mask=mask)


@untraced
def z_loss(logits: Tensor, *, mask: Tensor | None = None) -> Tensor:
    """The mean over tokens of logsumexp(logits)². See `router_loss`."""
    return router_loss(logits, z=1.0, mask=mask)


@untraced
def count_load_(load: Tensor, expert_ids: Tensor) -> Tensor:
    """Adds to load, int64 [E], each expert's number of entries in expert_ids [..., K].

    An id outside [0, E), such as padding's, is not counted. Returns `load`.
    """
    return call_op("count_load", {"load": load, "expert_ids": expert_ids}, {})[0]


@untraced
def balance_bias_(selection_bias: Tensor, load: Tensor, rate: float) -> Tensor:
    """Adds rate · sign(mean load − load) to selection_bias, float32 [E], and zeroes `load`.

    Returns `selection_bias`.
    """
    inputs = {"selection_bias": selection_bias, "load": load}
    return call_op("balance_bias", inputs, {"rate": rate})[0]
