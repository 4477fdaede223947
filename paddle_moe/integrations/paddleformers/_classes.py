"""Recognises PaddleFormers' classes by name: most of its models import only with PaddleFleet."""

from __future__ import annotations

from paddle.nn import Layer


def is_a(layer: object, *names: str) -> bool:
    """`isinstance`, for the classes of PaddleFormers with these names."""
    return any(
        each.__name__ in names and is_within(each.__module__, "paddleformers")
        for each in type(layer).__mro__
    )


def is_within(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


def has_unmodified_forward(layer: Layer) -> bool:
    module = getattr(type(layer).forward, "__module__", "")
    is_theirs = is_within(module, "paddleformers") or is_within(module, "paddle")
    return is_theirs and "forward" not in layer.__dict__
