"""How the layers' parameters start out."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer, initializer

from .._dtypes import FLOATS, to_tensor


def new_matrix(
    layer: Layer, shape: list[int], fan_in: int, attr: Any = None, *, seed: int = 0
) -> paddle.Tensor:
    """Uniform within ±1/√fan_in. Paddle's defaults would take a stack for a convolution kernel.

    The seed 0 stands for Paddle's global generator.
    """
    bound = fan_in**-0.5
    uniform = initializer.UniformInitializer(-bound, bound, seed)
    return layer.create_parameter(shape, attr, dtype=layer._dtype, default_initializer=uniform)


def new_bias(layer: Layer, shape: list[int], attr: Any = None) -> paddle.Tensor:
    return layer.create_parameter(
        shape, attr, dtype=layer._dtype, default_initializer=initializer.Constant(0.0), is_bias=True
    )


def new_selection_bias(num_experts: int) -> paddle.Tensor:
    """Float32 zeros that also load a half-precision value, which `set_state_dict` would refuse."""
    bias = to_tensor(np.zeros(num_experts, np.float32))
    if hasattr(bias, "__dict__"):  # not on Paddle 2.6
        # A parent's set_state_dict calls nothing else of ours. The detached twin avoids a cycle.
        bias.set_value = functools.partial(_set_widened, bias.detach())
    return bias


def _set_widened(tensor: paddle.Tensor, value: Any) -> None:
    if isinstance(value, paddle.Tensor) and value.dtype in (paddle.float16, paddle.bfloat16):
        value = value.numpy()
    is_half = isinstance(value, np.ndarray) and value.dtype in (np.float16, np.uint16)
    if is_half and tensor.dtype == paddle.float32:
        floats = value.view(FLOATS["bfloat16"]) if value.dtype == np.uint16 else value
        value = floats.astype(np.float32)
    tensor.set_value(value)
