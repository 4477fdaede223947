"""The whole token-choice layer as one op, for `MoELayer`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paddle import Tensor

from ._call import untraced
from ._options import activation_code, capacity_option, route_options
from ._trainable import call_differentiable


@untraced
def whole_layer(
    inputs: Sequence[Tensor | None],
    settings: Sequence[Any],
    *,
    recompute: bool = False,
    logits_gradient: bool = False,
) -> list[Tensor]:
    """Returns y, logits, weights and expert ids.

    `inputs` are those of custom_ops/ops/layer.cc, and `settings` the arguments of `layer_options`.
    """
    options = layer_options(*settings)
    return call_differentiable(
        "layer", inputs, *options, recompute=recompute, differentiable_outputs=1 + logits_gradient
    )[:4]


def layer_options(
    activation: str | None,
    shared_activation: str | None,
    capacity_factor: float | None,
    *routing: Any,
) -> tuple[list[int], list[float]]:
    """`routing` is the arguments of `route_options`."""
    activations = activation_code(activation), activation_code(shared_activation)
    ints, floats = route_options(*routing)
    return [*activations, *ints], [*floats, capacity_option(capacity_factor)]
