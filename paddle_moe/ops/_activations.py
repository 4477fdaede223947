"""The activations between an expert's two GEMMs."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from .._paddle.tracing import always_eager
from ._arguments import one_of, positive_float


class _Definition(NamedTuple):
    code: int  # It is that of kernels/common/activation.h. Exported models hold it.
    gated: bool = False
    parameters: dict[str, float | None] = {}  # Each has a default, or None if it must be given.


ACTIVATIONS: dict[str | None, _Definition] = {
    None: _Definition(0),
    "swiglu": _Definition(1, gated=True),
    "geglu": _Definition(2, gated=True),
    "clamped_swiglu": _Definition(3, gated=True, parameters={"alpha": 1.702, "limit": 7.0}),
    "gelu": _Definition(4),
    "gelu_tanh": _Definition(5),
    "relu": _Definition(6),
    "silu": _Definition(7),
    "geglu_tanh": _Definition(8, gated=True),
    "relu2": _Definition(9),
    "swiglu_limit_before": _Definition(10, gated=True, parameters={"limit": None}),
    "swiglu_limit_after": _Definition(11, gated=True, parameters={"limit": None}),
}
PARAMETERS = ("alpha", "limit")


class Activation:
    """An activation with its parameters. Every op and layer takes one in place of a name.

    docs/api.md gives each activation's formula and parameters. A parameter that is left out takes
    its default, and stays None if the activation has no such parameter.

    Attributes:
        alpha: the factor inside the sigmoid.
        limit: the bound to which the gate and up halves are clamped.
    """

    # This is no dataclass, because SOT rebuilds those field by field, and fails on a frozen one.
    # SOT also hashes an object before its `__init__` has run, which these defaults allow.
    name: str | None = None
    alpha: float | None = None
    limit: float | None = None

    @always_eager
    def __init__(
        self, name: str | None, *, alpha: float | None = None, limit: float | None = None
    ) -> None:
        one_of("activation", name, tuple(ACTIVATIONS))
        alpha, limit = _checked(name, "alpha", alpha), _checked(name, "limit", limit)
        vars(self).update(name=name, alpha=alpha, limit=limit)

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise AttributeError(f"an Activation is frozen, so {name} cannot change: make a new one")

    __delattr__ = __setattr__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Activation) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.name, self.alpha, self.limit))

    @property
    def gated(self) -> bool:
        """Whether it takes a gate half and an up half, and so halves the width."""
        return ACTIVATIONS[self.name].gated

    def __repr__(self) -> str:
        given = (f", {each}={getattr(self, each)}" for each in ACTIVATIONS[self.name].parameters)
        return f"Activation({self.name!r}{''.join(given)})"


ActivationLike: TypeAlias = "Activation | str | None"


def as_activation(given: Any) -> Activation:
    return given if isinstance(given, Activation) else Activation(given)


def _checked(name: str | None, parameter: str, value: Any) -> float | None:
    defaults = ACTIVATIONS[name].parameters
    if parameter not in defaults:
        if value is not None:
            raise ValueError(f"the activation {name} takes no {parameter}, got {value}")
        return None
    if value is None and (value := defaults[parameter]) is None:
        raise ValueError(
            f"the activation {name} needs a {parameter}: "
            f"pass paddle_moe.Activation({name!r}, {parameter}=...)"
        )
    value = positive_float(parameter, value)
    if np.float32(value) == 0:
        raise ValueError(f"{parameter} must be positive in float32, got {value}")
    return value
