"""Shortcuts that a layer may take around sublayers which run none of the user's code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from paddle import Tensor
from paddle.nn import Layer

from ._amp import amp_dtype, auto_cast

_Kind = TypeVar("_Kind", bound=type[Layer])


def skippable(*methods: str) -> Callable[[_Kind], _Kind]:
    """Remembers what a shortcut skips: a class's `forward`, and the `methods` that it calls."""

    def remember(kind: _Kind) -> _Kind:
        names = "__call__", "forward", *methods
        kind._stock_methods = tuple((name, getattr(kind, name)) for name in names)
        return kind

    return remember


def is_stock(layer: Layer, kind: type[Layer]) -> bool:
    """Whether skipping the call to this sublayer skips none of the user's code."""
    if type(layer) is not kind:
        return False
    own = layer.__dict__
    for name, method in kind._stock_methods:
        if name in own or getattr(kind, name) is not method:
            return False
    return len(layer._forward_pre_hooks) + len(layer._forward_post_hooks) == 0


def cast_once(x: Tensor, sublayers: Sequence[Any], kinds: Sequence[type[Layer]]) -> list[Tensor]:
    """x for each sublayer. Under AMP the stock ones share a cast; the user's code gets x as is."""
    if amp_dtype() is None:
        return [x] * len(sublayers)
    stock = [is_stock(sublayers[place], kind) for place, kind in enumerate(kinds)]
    cast = auto_cast(x)[0] if any(stock) else x
    return [cast if each else x for each in stock]
