"""How the layers' parameters start out."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.nn import Layer, initializer

from .._dtypes import float_name
from .._paddle.layer import default_dtype
from .._paddle.tensors import share_memory, unfilled_parameter


def new_matrix(
    layer: Layer, shape: list[int], fan_in: int, attr: Any = None, *, seed: int = 0
) -> paddle.Tensor:
    """Uniform within ±1/√fan_in. Paddle's defaults would take a stack for a convolution kernel.

    The seed 0 stands for Paddle's global generator.
    """
    bound = fan_in**-0.5
    uniform = initializer.UniformInitializer(-bound, bound, seed)
    return layer.create_parameter(
        shape, attr, dtype=default_dtype(layer), default_initializer=uniform
    )


def new_bias(layer: Layer, shape: list[int], attr: Any = None) -> paddle.Tensor:
    return layer.create_parameter(
        shape,
        attr,
        dtype=default_dtype(layer),
        default_initializer=initializer.Constant(0.0),
        is_bias=True,
    )


def parameter_from(
    layer: Layer, name: str, values: paddle.Tensor, trainable: bool
) -> paddle.Tensor:
    """A parameter for `layer` that takes over the memory of `values`."""
    parameter = unfilled_parameter(values.shape, float_name(values.dtype))
    parameter.name = paddle.utils.unique_name.generate(f"{layer.full_name()}.{name}")
    share_memory(values, parameter)
    parameter.trainable = trainable
    return parameter
