"""Gating, scatter and gather, with the conventions of DeepSpeed's inference engine."""

from __future__ import annotations

from paddle import Tensor

from .._paddle.tracing import untraced
from ._arguments import Counts, counts_tensor
from ._dispatch import call_op


@untraced
def top_k_gating(
    logits: Tensor, top_k: int, mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Routes by the softmax of logits [T, E], without renormalising.

    Returns expert_counts (int32 [E]), then scores (float32), assignments and offsets (int32), all
    [T, K]. An offset is a pair's position within its expert, in token order. Where `mask` [T] is
    false, the score is 0 and the other two are −1.
    """
    inputs = {"logits": logits, "mask": mask}
    counts, scores, assignments, offsets = call_op("top_k_gating", inputs, {"top_k": top_k})
    counts.stop_gradient = assignments.stop_gradient = offsets.stop_gradient = True
    return counts, scores, assignments, offsets


@untraced
def moe_scatter(
    activations: Tensor, expert_counts: Counts, assignments: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Copies each token of activations [T, H] to row (its expert's start + its offset).

    Returns moe_input [T·K, H], whose spare rows hold anything; expert_cumsum, the running sum of
    the counts (int64 [E]); and mapped_slots, each pair's row or −1 (int32 [T, K]).
    """
    inputs = {
        "activations": activations,
        "expert_counts": counts_tensor("expert_counts", expert_counts, activations),
        "assignments": assignments,
        "offsets": offsets,
    }
    moe_input, expert_cumsum, mapped_slots = call_op("moe_scatter", inputs, {})
    expert_cumsum.stop_gradient = mapped_slots.stop_gradient = True
    return moe_input, expert_cumsum, mapped_slots


@untraced
def moe_gather(
    moe_output: Tensor, scores: Tensor, mapped_slots: Tensor, normalize_scores: bool = False
) -> Tensor:
    """y[t] = Σₖ scores[t,k] · moe_output[mapped_slots[t,k]], over the slots that are not negative.

    `normalize_scores` divides by the sum of those slots' scores, if it is positive. For the
    gradient, no slot may appear twice.
    """
    inputs = {"moe_output": moe_output, "scores": scores, "mapped_slots": mapped_slots}
    return call_op("moe_gather", inputs, {"normalize_scores": normalize_scores})[0]
