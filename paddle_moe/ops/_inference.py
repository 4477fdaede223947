"""Calls the ops that have no gradient."""

from __future__ import annotations

from collections.abc import Sequence

from paddle import Tensor

from ._call import call_op, untraced


@untraced
def call_for_inference(
    name: str,
    inputs: Sequence[Tensor | None],
    int_options: Sequence[int],
    float_options: Sequence[float] = (),
) -> list[Tensor]:
    """`call_op` for a quantised op, whose gradient op raises."""
    return call_op(name, inputs, int_options, float_options)
