"""The whole token-choice layer as one op, for `MoELayer`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paddle import Tensor

from ._call import untraced
from ._inference import call_for_inference
from ._options import activation_code, capacity_option, route_options
from ._quantized_weight import QuantizedWeight
from ._quantized_weight import layer_options as quantized_layer_options
from ._trainable import call_differentiable

_formats = untraced(quantized_layer_options)


@untraced
def whole_layer(
    inputs: Sequence[Tensor | None],
    settings: Sequence[Any],
    *,
    formats: Sequence[int] = (),
    recompute: bool = False,
    logits_gradient: bool = False,
) -> list[Tensor]:
    """Returns y, logits, weights and expert ids.

    `inputs` are those of custom_ops/ops/layer.cc, and `settings` the arguments of `layer_options`.
    For quantised experts, `inputs` and `formats` are what `unpack_quantized` returns.
    """
    ints, floats = layer_options(*settings)
    if formats:
        return call_for_inference("quantized_layer", inputs, [*formats, *ints], floats)
    outputs = 1 + logits_gradient
    return call_differentiable(
        "layer", inputs, ints, floats, recompute=recompute, differentiable_outputs=outputs
    )[:4]


def unpack_quantized(
    inputs: list[Any], activation: str | None, shared_activation: str | None
) -> tuple[list[Any], list[int]]:
    """From `layer`'s inputs with quantised matrices to `quantized_layer`'s, and their formats."""
    w_in, w_out, shared_in, shared_out = inputs[2], inputs[3], inputs[9], inputs[10]
    if isinstance(shared_in, QuantizedWeight):
        formats = _formats((w_in, w_out, activation), (shared_in, shared_out, shared_activation))
        shared_scales = [shared_in.scales, shared_out.scales]
        shared_in, shared_out = shared_in.values, shared_out.values
    else:
        formats, shared_scales = _formats((w_in, w_out, activation)), [None, None]
    unpacked = inputs + [w_in.scales, w_out.scales] + shared_scales
    unpacked[2], unpacked[3] = w_in.values, w_out.values
    unpacked[9], unpacked[10] = shared_in, shared_out
    return unpacked, formats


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
