"""The activations between an expert's two GEMMs."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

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
}
PARAMETERS = ("alpha", "limit")


@dataclass(frozen=True, repr=False)
class Activation:
    """An activation with its parameters. Every op and layer takes one in place of a name.

    docs/api.md gives each activation's formula and parameters. A parameter that is left out takes
    its default, and stays None if the activation has no such parameter.

    Attributes:
        alpha: the factor inside the sigmoid.
        limit: the bound to which the gate and up halves are clamped.
    """

    name: str | None
    _: KW_ONLY
    alpha: float | None = None
    limit: float | None = None

    def __post_init__(self) -> None:
        one_of("activation", self.name, tuple(ACTIVATIONS))
        for parameter in PARAMETERS:
            value = _checked(self.name, parameter, getattr(self, parameter))
            object.__setattr__(self, parameter, value)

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
