"""Balancing without a loss."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.nn import Layer

from .. import ops
from ..ops._arguments import non_negative_float
from ._router import Router


def update_selection_bias(model: Layer, rate: float = 1e-3, *, group: Any = None) -> None:
    """Moves each router's selection bias towards its idle experts. Call it after an optimiser step.

    For every `Router` in `model` that has a selection bias, this adds rate · sign(mean load − load)
    to the bias and zeroes `expert_load`.

    Args:
        model: any layer that holds routers, or a router.
        group: once `paddle.distributed` is initialised, the load is first summed over this group,
            by default over all ranks. Each of its ranks must call this, and hold the same routers.
    """
    if not isinstance(model, Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, got {type(model).__name__}")
    rate = non_negative_float("rate", rate)  # A schedule may end on 0.
    routers = [
        layer
        for layer in model.sublayers(include_self=True)
        if isinstance(layer, Router) and layer.selection_bias is not None
    ]
    if not routers:
        raise ValueError("model has no Router with a selection bias: pass selection_bias=True")
    for router in routers:
        if paddle.distributed.is_initialized():
            paddle.distributed.all_reduce(router.expert_load, group=group)
        ops.balance_bias_(router.selection_bias, router.expert_load, rate)
