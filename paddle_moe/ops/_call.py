"""Calls a registered op in whichever mode Paddle is in."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import paddle
from paddle.base.layer_helper import LayerHelper
from paddle.utils.cpp_extension.extension_utils import parse_op_info

from .._library import load_ops

_PREFIX = "static_op_paddle_moe_"

# Marks a function that to_static must run as it is, not trace: a bare op call breaks an SOT graph.
untraced = paddle.jit.marker.unified if hasattr(paddle.jit, "marker") else paddle.jit.not_to_static


@untraced
def call_op(
    name: str,
    inputs: Sequence[paddle.Tensor | None],
    int_options: Sequence[int],
    float_options: Sequence[float] = (),
) -> list[paddle.Tensor]:
    load_ops()
    op, options = _PREFIX + name, (list(int_options), list(float_options))
    eager = paddle.in_dynamic_mode()
    _check_tensors(op, inputs, eager)
    if eager:
        return list(paddle.base.core.eager._run_custom_op(op, *inputs, *options))
    if paddle.framework.in_pir_mode():
        return list(paddle._C_ops._run_custom_op(op, *inputs, *options))
    return _append_to_program(op, inputs, options)


@functools.cache
def _declared_inputs(op: str) -> list[tuple[str, bool]]:
    """Each input's name, and whether it is optional."""
    return [(name.partition("@")[0], "@OPTIONAL" in name) for name in parse_op_info(op)[0]]


def _check_tensors(op: str, inputs: Sequence[Any], eager: bool) -> None:
    kinds = paddle.Tensor if eager else (paddle.Tensor, paddle.static.Variable, paddle.pir.Value)
    for (name, optional), given in zip(_declared_inputs(op), inputs, strict=True):
        if optional and given is None:
            continue
        if not isinstance(given, kinds):
            raise TypeError(f"{name} must be a paddle.Tensor, got {type(given).__name__}")
        if optional and eager and not given._is_initialized():
            _check_may_be_left_out(name, given, inputs)


def _check_may_be_left_out(name: str, tensor: paddle.Tensor, inputs: Sequence[Any]) -> None:
    """Paddle hands the op an optional input that holds no memory as if it were None."""
    if 0 not in tensor.shape:
        raise ValueError(
            f"{name} holds no data: it was made under LazyGuard and never filled, or was freed"
        )
    others = (each for each in inputs if each is not None and each is not tensor)
    if not any(0 in each.shape for each in others):
        raise ValueError(f"{name} must be None or match the other inputs, got {list(tensor.shape)}")


def _append_to_program(op: str, inputs: Sequence[Any], options: Sequence[Any]) -> list[Any]:
    """The static graphs of Paddle 2.6."""
    input_names, attribute_names, output_names = parse_op_info(op)
    helper = LayerHelper(op)
    outputs = {name: helper.create_variable(dtype="float32") for name in output_names}
    helper.append_op(
        type=op,
        inputs={n: each for n, each in zip(input_names, inputs, strict=True) if each is not None},
        outputs=outputs,
        attrs=dict(zip(attribute_names, options, strict=True)),
    )
    return list(outputs.values())
