"""The whole token-choice layer as one op, for `MoELayer`."""

from __future__ import annotations

from collections.abc import Sequence

from paddle import Tensor

from ._call import untraced
from ._options import capacity_option
from ._trainable import call_differentiable


@untraced
def whole_layer(
    inputs: Sequence[Tensor | None],
    activations: Sequence[int],
    routing: tuple[list[int], list[float]],
    *,
    capacity_factor: float | None = None,
    recompute: bool = False,
    logits_gradient: bool = False,
) -> list[Tensor]:
    """Returns y, logits, weights and expert ids. `inputs` are those of custom_ops/ops/layer.cc."""
    options = [*activations, *routing[0]], [*routing[1], capacity_option(capacity_factor)]
    return call_differentiable(
        "layer", inputs, *options, recompute=recompute, differentiable_outputs=1 + logits_gradient
    )[:4]
