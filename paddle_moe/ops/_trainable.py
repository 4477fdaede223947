"""Chooses between an op and its trainable namesake. See custom_ops/ops/support/training.h."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor

from .._paddle.custom_op import before_exit
from .._paddle.tracing import detached, in_pir_mode, untraced
from ._call import call_op, check_tensors, declared_inputs
from ._options import flag


@untraced
def call_differentiable(
    name: str,
    inputs: Sequence[Tensor | None],
    int_options: Sequence[int],
    float_options: Sequence[float] = (),
    *,
    recompute: bool = False,
    trainable_name: str | None = None,
    differentiable_outputs: int = 1,
) -> list[Tensor]:
    """The op's outputs, and after them whatever it keeps for its gradient."""
    recompute = flag("recompute", recompute)
    if not wants_gradient(inputs):
        return call_op(name, inputs, int_options, float_options)

    eager = paddle.in_dynamic_mode()
    frozen = [getattr(each, "stop_gradient", True) for each in inputs]
    trainable = "trainable_" + (trainable_name or name)
    absent = [
        given is None and not optional
        for given, (_, optional) in zip(inputs, declared_inputs(trainable), strict=True)
    ]
    check_tensors(name, inputs)  # by the plain op's rules: its namesake lets fewer be None
    is_pir = not eager and in_pir_mode()
    if is_pir:  # or a weight that is unfrozen after tracing would get the one-element gradient
        inputs = [detached(x) if x is not None and x.stop_gradient else x for x in inputs]
    if any(absent):
        # A daemon thread inside one of Paddle's own ops would also abort the program's exit.
        stand_in = before_exit(paddle.empty, [1], "float32")
        inputs = [stand_in if gone else each for gone, each in zip(absent, inputs, strict=True)]
    # Paddle 2.6's static graphs give every input's gradient its full shape.
    skips_frozen = eager or is_pir
    options = [_bits(absent), _bits(frozen) if skips_frozen else 0, int(recompute), *int_options]
    outputs = call_op(trainable, inputs, options, float_options)
    for output in outputs[differentiable_outputs:]:
        output.stop_gradient = True
    return outputs


def wants_gradient(inputs: Sequence[Tensor | None]) -> bool:
    for each in inputs:
        if each is not None and not getattr(each, "stop_gradient", True):
            # A traced graph may be run with gradients later, so there only the inputs decide.
            return not paddle.in_dynamic_mode() or paddle.is_grad_enabled()
    return False


def _bits(flags: Sequence[bool]) -> int:
    return sum(each << place for place, each in enumerate(flags))
