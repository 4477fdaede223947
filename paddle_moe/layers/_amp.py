"""Mixed precision. `auto_cast` casts nothing for a custom op, so the layers do it themselves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paddle import Tensor
from paddle.nn import Layer

from .._dtypes import float_name
from .._paddle.layer import is_unmodified
from .._paddle.tracing import untraced
from .._paddle.training import amp_dtype
from ..ops import QuantizedWeight
from ..ops._main_grad import note_cast


@untraced
def auto_cast(*tensors: Any) -> list[Any]:
    """The tensors, in `amp_dtype` if there is one."""
    dtype = amp_dtype()
    return list(tensors) if dtype is None else [_cast(each, dtype) for each in tensors]


def cast_matrix(matrix: Any) -> Any:
    """SOT loses track of a quantised weight that passes through an untraced function."""
    return matrix if isinstance(matrix, QuantizedWeight) else auto_cast(matrix)[0]


def _cast(tensor: Any, dtype: str) -> Any:
    """Leaves None as it is, and likewise whatever the op will refuse."""
    try:
        present = float_name(tensor.dtype)
    except (AttributeError, ValueError):
        return tensor
    if present == dtype:
        return tensor
    cast = tensor.astype(dtype)
    note_cast(tensor, cast)
    return cast


def cast_once(x: Tensor, sublayers: Sequence[Any], kinds: Sequence[type[Layer]]) -> list[Tensor]:
    """x for each sublayer. The unmodified ones share one cast, and the user's code gets x as is."""
    if amp_dtype() is None:
        return [x] * len(sublayers)
    unmodified = [is_unmodified(sublayers[place], kind) for place, kind in enumerate(kinds)]
    cast = auto_cast(x)[0] if any(unmodified) else x
    return [cast if each else x for each in unmodified]
