"""A registered op: its signature, and the ways to run it on inputs and options given by name."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import paddle
from paddle import Tensor

from .._paddle import custom_op
from ..build._library import load_ops
from ._options import option_names

_PREFIX = "static_op_paddle_moe_"

Inputs = dict[str, Any]


def _getter(names: list[str]) -> Callable[[Inputs], tuple[Any, ...]]:
    return operator.itemgetter(*names) if len(names) > 1 else lambda inputs: (inputs[names[0]],)


class Op:
    """A registered op's signature."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.direct = custom_op.bind_direct(load_ops(), _PREFIX + name)
        self.is_optional = custom_op.declared_inputs(_PREFIX + name)
        self.outputs = custom_op.declared_outputs(_PREFIX + name)
        self.ordered = _getter([*self.is_optional])
        self._bits = {each: 1 << place for place, each in enumerate(self.is_optional)}
        # A gradient op takes the options of its forward op.
        self.int_options, self.float_options = option_names(name.removesuffix("_backward"))

    def listed(self, options: dict[str, Any]) -> tuple[list[int], list[float]]:
        """The two lists of options. Those that are not given are 0."""
        return (
            [options.get(name, 0) for name in self.int_options],
            [options.get(name, 0.0) for name in self.float_options],
        )

    def run(self, inputs: Inputs, options: dict[str, Any]) -> list[Tensor]:
        return custom_op.run(_PREFIX + self.name, self.ordered(inputs), *self.listed(options))

    def run_unrecorded(self, inputs: Inputs, options: dict[str, Any]) -> list[Tensor]:
        """For a call that records no gradient, which in eager mode need not go through Paddle."""
        if paddle.in_dynamic_mode():
            outputs = self.direct(self.ordered(inputs), *self.listed(options))
            if outputs is not None:
                return outputs
        return self.run(inputs, options)

    def bits(self, names: Iterable[str]) -> int:
        """An option with a bit for each input, which is set for those that are named."""
        return sum(map(self._bits.__getitem__, names))


registered = functools.cache(Op)
