"""Shortcuts that a layer may take around sublayers which run none of the user's code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paddle import Tensor
from paddle.nn import Layer

from ._amp import amp_dtype, auto_cast


def is_stock(layer: Layer, kind: type[Layer]) -> bool:
    """Whether skipping the call to this sublayer skips none of the user's code."""
    return (
        type(layer) is kind
        and len(layer._forward_pre_hooks) + len(layer._forward_post_hooks) == 0
        and "forward" not in layer.__dict__
    )


def cast_once(x: Tensor, sublayers: Sequence[Any], kinds: Sequence[type[Layer]]) -> list[Tensor]:
    """x for each sublayer. Under AMP the stock ones share a cast; the user's code gets x as is."""
    if amp_dtype() is None:
        return [x] * len(sublayers)
    stock = [is_stock(sublayers[place], kind) for place, kind in enumerate(kinds)]
    cast = auto_cast(x)[0] if any(stock) else x
    return [cast if each else x for each in stock]
