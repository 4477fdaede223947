"""The whole token-choice layer as one op, for `MoELayer`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paddle import Tensor

from .._paddle.tracing import untraced
from ._inference import call_for_inference
from ._options import activation_code, capacity_option, route_options
from ._quantized_weight import QuantizedWeight, size_options
from ._trainable import call_differentiable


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
    For quantised experts, `inputs` come from `unpack_quantized` and `formats` from
    `format_options`.
    """
    ints, floats = layer_options(*settings)
    if formats:
        return call_for_inference("quantized_layer", inputs, [*formats, *ints], floats)
    outputs = 1 + logits_gradient
    return call_differentiable(
        "layer", inputs, ints, floats, recompute=recompute, differentiable_outputs=outputs
    )[:4]


def quantized_matrices(inputs: list[Any]) -> list[Any]:
    """Of `layer`'s inputs, the experts' matrices, then the shared expert's if it is quantised."""
    return inputs[2:4] + inputs[9:11] if isinstance(inputs[9], QuantizedWeight) else inputs[2:4]


@untraced
def format_options(activation: Any, shared_activation: Any, *matrices: Any) -> list[int]:
    """Checks `quantized_matrices`, and returns the first options of `quantized_layer`."""
    shared = (matrices[2], matrices[3], shared_activation) if len(matrices) > 2 else None
    return size_options((matrices[0], matrices[1], activation), shared)


def unpack_quantized(inputs: list[Any]) -> list[Any]:
    """From `layer`'s inputs with quantised matrices to those of `quantized_layer`."""
    w_in, w_out, shared_in, shared_out = inputs[2], inputs[3], inputs[9], inputs[10]
    unpacked = inputs + [w_in.scales, w_out.scales, None, None]
    unpacked[2], unpacked[3] = w_in.values, w_out.values
    if isinstance(shared_in, QuantizedWeight):
        unpacked[9], unpacked[10] = shared_in.values, shared_out.values
        unpacked[14], unpacked[15] = shared_in.scales, shared_out.scales
    return unpacked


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
