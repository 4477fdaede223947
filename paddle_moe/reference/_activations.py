"""Every activation, with its value and its derivative."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy import ndarray

from ._math import sigmoid


class WithParameters(Protocol):
    """An activation such as `paddle_moe.Activation`. A parameter that is None takes its default."""

    @property
    def name(self) -> str | None: ...
    @property
    def alpha(self) -> float | None: ...
    @property
    def limit(self) -> float | None: ...


ActivationLike = WithParameters | str | None


class Curve(NamedTuple):
    """A function of each element."""

    value: Callable[[ndarray], ndarray]
    derivative: Callable[[ndarray], ndarray]

    def then(self, outer: Curve) -> Curve:
        return Curve(
            lambda x: outer.value(self.value(x)),
            lambda x: outer.derivative(self.value(x)) * self.derivative(x),
        )


def _swish(alpha: float) -> Curve:
    return Curve(
        lambda x: x * sigmoid(alpha * x),
        lambda x: sigmoid(alpha * x) * (1 + alpha * x * sigmoid(-alpha * x)),
    )


def _clip(low: float, high: float) -> Curve:
    return Curve(lambda x: np.clip(x, low, high), lambda x: (low <= x) & (x <= high))


def _normal_cdf(x: ndarray) -> ndarray:
    return 0.5 * (1 + np.vectorize(math.erf, otypes=[np.float64])(x / math.sqrt(2)))


def _gelu_tanh_term(x: ndarray) -> ndarray:
    return np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def _gelu_tanh_derivative(x: ndarray) -> ndarray:
    tanh, factor = _gelu_tanh_term(x), math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x**2)
    return 0.5 * (1 + tanh) + 0.5 * x * (1 - tanh**2) * factor


_IDENTITY = Curve(lambda x: x, np.ones_like)
_PLUS_ONE = Curve(lambda x: x + 1, np.ones_like)
_RELU = Curve(lambda x: np.maximum(x, 0), lambda x: x > 0)
_SILU = _swish(1)
_GELU = Curve(
    lambda x: x * _normal_cdf(x),
    lambda x: _normal_cdf(x) + x * np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi),
)
_GELU_TANH = Curve(lambda x: 0.5 * x * (1 + _gelu_tanh_term(x)), _gelu_tanh_derivative)


def _clamped_swiglu(alpha: float = 1.702, limit: float = 7) -> list[Curve]:
    return [_clip(-math.inf, limit).then(_swish(alpha)), _clip(-limit, limit).then(_PLUS_ONE)]


# Each entry takes the activation's parameters and gives its curves. A gated activation has two,
# one for the gate and one for up, and its value is their product.
ACTIVATIONS: dict[str | None, Callable[..., list[Curve]]] = {
    None: lambda: [_IDENTITY],
    "gelu": lambda: [_GELU],
    "gelu_tanh": lambda: [_GELU_TANH],
    "relu": lambda: [_RELU],
    "silu": lambda: [_SILU],
    "swiglu": lambda: [_SILU, _IDENTITY],
    "geglu": lambda: [_GELU, _IDENTITY],
    "clamped_swiglu": _clamped_swiglu,
    "geglu_tanh": lambda: [_GELU_TANH, _IDENTITY],
    "relu2": lambda: [_RELU.then(Curve(np.square, lambda x: 2 * x))],
    "swiglu_limit_before": lambda limit: [
        _clip(-math.inf, limit).then(_SILU),
        _clip(-limit, limit),
    ],
    "swiglu_limit_after": lambda limit: [_SILU.then(_clip(-math.inf, limit)), _clip(-limit, limit)],
}


def _curves(activation: ActivationLike) -> list[Curve]:
    if activation is None or isinstance(activation, str):
        name, given = activation, {}
    else:
        name, given = activation.name, {"alpha": activation.alpha, "limit": activation.limit}
    if name not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}")
    return ACTIVATIONS[name](**{key: value for key, value in given.items() if value is not None})


def activate(z: ndarray, activation: ActivationLike) -> ndarray:
    """A gated activation reads the first half of the last axis as the gate, the second as up."""
    curves = _curves(activation)
    if len(curves) == 1:
        return curves[0].value(z)
    gate, up = np.array_split(z, 2, axis=-1)
    return curves[0].value(gate) * curves[1].value(up)


def activate_grad(dy: ndarray, z: ndarray, activation: ActivationLike) -> ndarray:
    curves = _curves(activation)
    if len(curves) == 1:
        return dy * curves[0].derivative(z)
    gate, up = np.array_split(z, 2, axis=-1)
    by_gate = curves[0].derivative(gate) * curves[1].value(up)
    by_up = curves[0].value(gate) * curves[1].derivative(up)
    return np.concatenate([dy * by_gate, dy * by_up], axis=-1)
