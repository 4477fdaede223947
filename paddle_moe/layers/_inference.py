"""`MoELayer`'s shortcut for plain eager inference, where host time bounds decoding.

It reads Paddle's registries directly, because `Layer.__getattr__` takes a microsecond a name, and
keeps no tensor between calls. It declines whatever is unusual or wrong, and the general route
then serves or refuses that.
"""

# ruff: noqa: SIM401  `get` would evaluate its default, which is the slow look-up.

from __future__ import annotations

import functools
import weakref
from typing import Any

from paddle import Tensor
from paddle.nn import Layer

from .._paddle.layer import (
    is_unmodified,
)
from .._paddle.tracing import in_sot
from .._paddle.training import (
    amp_dtype,
)
from ..ops import QuantizedWeight
from ..ops._call import direct_op
from ..ops._layer import format_options, layer_options, quantized_matrices, unpack_quantized
from ._experts import Experts, SharedExpert
from ._router import Router

_options = functools.lru_cache(typed=True)(layer_options)


@functools.lru_cache(maxsize=4096)
def _formats(activation: Any, shared_activation: Any, *matrices: weakref.ref) -> list[int]:
    """Weak references, so that the cache keeps no weight alive."""
    return format_options(activation, shared_activation, *(each() for each in matrices))


def infer(layer: Layer, x: Tensor, mask: Tensor | None, with_routing: bool) -> list[Tensor] | None:
    """In dynamic mode. Returns y and, if asked, logits, weights and expert ids. None declines."""
    if in_sot() or amp_dtype():
        return None
    try:
        sublayers = layer._sub_layers
        router, experts = sublayers["router"], sublayers["experts"]
        shared = sublayers["shared_expert"] if "shared_expert" in sublayers else layer.shared_expert
        if not (is_unmodified(router, Router) and is_unmodified(experts, Experts)):
            return None
        routing, weights = router._parameters, experts._parameters
        inputs = [
            x,
            routing["weight"],
            weights["w_in"] if "w_in" in weights else experts.w_in,
            weights["w_out"] if "w_out" in weights else experts.w_out,
            routing["bias"] if "bias" in routing else router.bias,
            router._buffers["selection_bias"],
            mask,
            weights["b_in"] if "b_in" in weights else experts.b_in,
            weights["b_out"] if "b_out" in weights else experts.b_out,
        ]
        if shared is None:
            inputs += None, None, None
            shared_activation = None
        elif is_unmodified(shared, SharedExpert):
            weights = shared._parameters
            inputs += (
                weights["w_in"] if "w_in" in weights else shared.w_in,
                weights["w_out"] if "w_out" in weights else shared.w_out,
                weights["gate"] if "gate" in weights else shared.gate,
            )
            shared_activation = shared.activation
        else:
            return None
        activation = experts.activation
        ints, floats = _options(
            activation, shared_activation, experts.capacity_factor, *router._settings()
        )
        op = "layer"
        if type(inputs[2]) is QuantizedWeight:
            matrices = map(weakref.ref, quantized_matrices(inputs))
            ints = _formats(activation, shared_activation, *matrices) + ints
            inputs = unpack_quantized(inputs)
            op = "quantized_layer"
    except (KeyError, TypeError):  # a member of another kind, or a setting that has no hash
        return None

    counts = router._is_counting()
    only_y = not (with_routing or counts)
    outputs = direct_op(op)(inputs, [*ints, int(only_y)], floats)
    if counts and outputs is not None:
        router._count(outputs[3])
    return outputs
