"""Calls a registered op in whichever mode Paddle is in."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from .._paddle import custom_op
from .._paddle.tensors import (
    check_tensor,
    is_filled,
)
from .._paddle.tracing import untraced
from ..build._library import load_ops

_PREFIX = "static_op_paddle_moe_"


@untraced
def call_op(
    name: str,
    inputs: Sequence[Tensor | None],
    int_options: Sequence[int],
    float_options: Sequence[float] = (),
) -> list[Tensor]:
    eager = paddle.in_dynamic_mode()
    if eager and (outputs := direct_op(name)(inputs, int_options, float_options)) is not None:
        return outputs
    check_tensors(name, inputs)
    return custom_op.run(_PREFIX + name, inputs, int_options, float_options)


@functools.cache
def direct_op(name: str) -> custom_op.DirectCall:
    return custom_op.bind_direct(load_ops(), _PREFIX + name)


@functools.cache
def declared_inputs(name: str) -> list[tuple[str, bool]]:
    """Each input's name, and whether it is optional."""
    load_ops()
    return list(custom_op.declared_inputs(_PREFIX + name).items())


@functools.cache
def _places(name: str) -> tuple[list[int], list[int]]:
    """Those of the required inputs, and those of the optional ones."""
    inputs = list(enumerate(declared_inputs(name)))
    return (
        [place for place, (_, optional) in inputs if not optional],
        [place for place, (_, optional) in inputs if optional],
    )


def check_tensors(op: str, inputs: Sequence[Any]) -> None:
    """This cannot wait until the op refuses: a None or a tensor that is not dense crashes Paddle,
    and an unfilled option passes."""
    required, optional = _places(op)
    for place in required:
        if not _is_dense(inputs[place]):
            return _check_in_full(op, inputs)
    for place in optional:
        given = inputs[place]
        if given is not None and not (_is_dense(given) and is_filled(given)):
            return _check_in_full(op, inputs)
    return None


def _is_dense(given: Any) -> bool:
    return isinstance(given, Tensor) and given.is_dense()


def _check_in_full(op: str, inputs: Sequence[Any]) -> None:
    eager = paddle.in_dynamic_mode()
    for (name, optional), given in zip(declared_inputs(op), inputs, strict=True):
        if optional and given is None:
            continue
        check_tensor(name, given)
        if optional and eager and not is_filled(given):
            _check_may_be_left_out(name, given, inputs)


def _check_may_be_left_out(name: str, tensor: Tensor, inputs: Sequence[Any]) -> None:
    """Paddle hands the op an optional input that holds no memory as if it were None."""
    if 0 not in tensor.shape:
        raise ValueError(
            f"{name} holds no data: it was made under LazyGuard and never filled, or was freed"
        )
    others = (each for each in inputs if each is not None and each is not tensor)
    if not any(0 in each.shape for each in others):
        raise ValueError(f"{name} must be None or match the other inputs, got {list(tensor.shape)}")
