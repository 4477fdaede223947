"""Score and select."""

from __future__ import annotations

from paddle import Tensor

from .._dtypes import DTypeLike, float_name
from .._paddle.tracing import keeps_defaults, untraced
from ._dispatch import call_op, call_with_matrices


@keeps_defaults
def router_gemm(
    hidden_states: Tensor,
    router_weights: Tensor,
    out_dtype: DTypeLike = None,
    *,
    bias: Tensor | None = None,
    batch_invariant: bool = False,
    fuse_main_grad: bool = False,
) -> Tensor:
    """hidden_states [..., H] · router_weights [E, H]ᵀ + bias [E], summed in float32.

    The weights may be float32 beside half-precision states. `out_dtype` is float32 or, by
    default, the states' dtype. The last two options are as in `fused_experts`.
    """
    inputs = {"hidden_states": hidden_states, "router_weights": router_weights, "bias": bias}
    settings = {
        "float32_logits": _wants_float32(hidden_states, out_dtype),
        "batch_invariant": batch_invariant,
        "fuse_main_grad": fuse_main_grad,
    }
    return call_with_matrices("router_gemm", inputs, settings)


@untraced
def _wants_float32(hidden_states: Tensor, out_dtype: DTypeLike) -> bool:
    wanted = None if out_dtype is None else float_name(out_dtype, "out_dtype")
    if wanted not in (None, "float32") and wanted != float_name(hidden_states.dtype):
        raise ValueError(
            f"out_dtype must be float32 or hidden_states' {hidden_states.dtype}, got {out_dtype}"
        )
    return wanted == "float32"


@untraced
def route(
    logits: Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = False,
    selection_bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    group_score: str = "top2",
    scale: float = 1.0,
    mask: Tensor | None = None,
    *,
    expert_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Picks each token's `top_k` experts from logits [..., E].

    Returns float32 weights and int32 expert ids, both [..., K], best first, lower id on ties.

    Args:
        scoring: "softmax", "sigmoid" or "sqrt_softplus".
        renormalize: divide the K weights by their sum.
        selection_bias: [E] or [1, E], added to the scores to choose experts, never to weights.
        num_groups: equal, contiguous groups of experts.
        top_groups: how many of the groups a token may use.
        group_score: rate a group by the sum of its two best biased scores ("top2") or by its best
            ("max").
        scale: multiplies the weights last.
        mask: [...], false or 0 for padding, which gets id −1 and weight 0.
        expert_ids: [..., K]. These take the place of the choice, which the selection bias and the
            groups would steer, and get their weights as if chosen. An id outside [0, E) becomes −1
            with weight 0.
    """
    inputs = {
        "logits": logits,
        "selection_bias": selection_bias,
        "mask": mask,
        "given_ids": expert_ids,
    }
    settings = {
        "top_k": top_k,
        "scoring": scoring,
        "renormalize": renormalize,
        "num_groups": num_groups,
        "top_groups": top_groups,
        "group_score": group_score,
        "scale": scale,
    }
    weights, expert_ids = call_op(
        "route" if expert_ids is None else "given_route", inputs, settings
    )
    expert_ids.stop_gradient = True
    return weights, expert_ids
