"""Expert-choice routing: in each sequence, each expert picks its tokens."""

from __future__ import annotations

import re

from paddle import Tensor

from .._paddle.tracing import untraced
from ._activations import ActivationLike
from ._arguments import check_act_type, int_in_range
from ._dispatch import call_op

# What `moe` calls the arguments of `expert_choice`.
_MOE_NAMES = {
    "w_in": "bmm0_weight",
    "b_in": "bmm0_bias",
    "w_out": "bmm1_weight",
    "b_out": "bmm1_bias",
}


@untraced
def expert_choice_route(
    gate: Tensor, capacity: int, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each expert takes the `capacity` tokens of greatest p, the softmax of gate [B, S, E] over E.

    Returns p (float32) and the tokens' places in their sequence (int32), both [B, E, capacity],
    best first, the earlier token on ties. Where too few tokens remain they are 0 and −1.
    `mask` [B, S] is false for padding.
    """
    settings = {"capacity": int_in_range("capacity", capacity, 0)}
    weights, token_ids = call_op("expert_choice_route", {"gate": gate, "mask": mask}, settings)
    return weights, token_ids


@untraced
def expert_choice(
    x: Tensor,
    gate: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None = None,
    b_out: Tensor | None = None,
    *,
    activation: ActivationLike = "swiglu",
    capacity: int | None = None,
    capacity_factor: float | None = None,
    mask: Tensor | None = None,
    residual: bool = False,
    recompute: bool = False,
) -> Tensor:
    """y[b,s] = Σ p · expert(x[b,s]) over the experts that took the token, plus x if `residual`.

    x is [B, S, H] and gate [B, S, E]; see `expert_choice_route`. The weights, biases, activation
    and `recompute` are those of `fused_experts`. An expert takes `capacity` tokens of each
    sequence, or ⌈capacity_factor · S / E⌉, or with neither S // 16. S counts padding too.
    """
    if capacity is not None and capacity_factor is not None:
        raise ValueError("give capacity or capacity_factor, not both")
    inputs = dict(x=x, gate=gate, w_in=w_in, w_out=w_out, b_in=b_in, b_out=b_out, mask=mask)
    settings = {
        "activation": activation,
        "capacity": capacity,
        "capacity_factor": capacity_factor,
        "residual": residual,
        "recompute": recompute,
    }
    return call_op("expert_choice", inputs, settings)[0]


@untraced
def moe(
    x: Tensor,
    gate: Tensor,
    bmm0_weight: Tensor,
    bmm0_bias: Tensor | None,
    bmm1_weight: Tensor,
    bmm1_bias: Tensor | None,
    act_type: str,
    capacity: int | None = None,
    *,
    mask: Tensor | None = None,
) -> Tensor:
    """Paddle 2.6's `fused_ec_moe`: `expert_choice` with the residual and "gelu" or "relu"."""
    tensors = x, gate, bmm0_weight, bmm1_weight, bmm0_bias, bmm1_bias
    activation = check_act_type(act_type)
    try:
        return expert_choice(
            *tensors, activation=activation, capacity=capacity, mask=mask, residual=True
        )
    except (TypeError, ValueError) as error:
        message = re.sub(r"\b[wb]_(in|out)\b", lambda name: _MOE_NAMES[name[0]], str(error))
        raise type(error)(message) from None
