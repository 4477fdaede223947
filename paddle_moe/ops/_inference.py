"""Calls the quantised ops, whose gradient ops raise."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor

from .._paddle.tracing import untraced
from ._call import call_op, check_tensors, declared_inputs

# The inputs that those gradient ops name. In eager mode, any input reaches them.
_GUARDED = ("x", "weights", "router_weight", "x_scales", "w_scales")


@untraced
def call_for_inference(
    name: str,
    inputs: Sequence[Tensor | None],
    int_options: Sequence[int],
    float_options: Sequence[float] = (),
) -> list[Tensor]:
    """`call_op`, such that a backward pass raises whichever input it is for."""
    if not paddle.in_dynamic_mode():
        check_tensors(name, inputs)
        inputs = _with_a_guarded_gradient([each for each, _ in declared_inputs(name)], list(inputs))
    return call_op(name, inputs, int_options, float_options)


def _with_a_guarded_gradient(names: list[str], inputs: list[Tensor | None]) -> list[Tensor | None]:
    """A static graph drops a gradient op if none of the inputs that it names wants a gradient."""
    wanting = {
        name: each
        for name, each in zip(names, inputs, strict=True)
        if each is not None and not each.stop_gradient and paddle.is_floating_point(each)
    }
    if wanting and wanting.keys().isdisjoint(_GUARDED):
        place = names.index("x_scales" if "x_scales" in names else "x")
        inputs[place] = call_op("depend_on", [inputs[place], next(iter(wanting.values()))], [])[0]
    return inputs
