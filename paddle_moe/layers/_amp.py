"""Mixed precision. `auto_cast` casts nothing for a custom op, so the layers do it themselves."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.nn import Layer

from .._dtypes import float_name
from ..ops._call import untraced

_core: Any = paddle.base.core
_IS_PADDLE_2 = not hasattr(_core, "_get_amp_attrs")
# Paddle's flag for a layer that `paddle.amp.decorate` may cast. Paddle 2.6 misspells it.
_MAY_CAST = "_cast_to_low_precison" if _IS_PADDLE_2 else "_cast_to_low_precision"
_amp_state = paddle.base.framework._dygraph_tracer if _IS_PADDLE_2 else _core._get_amp_attrs
_CASTING_LEVELS = (_core.AmpLevel.O1, _core.AmpLevel.O2)


def keep_float32(layer: Layer) -> None:
    setattr(layer, _MAY_CAST, False)


def keeps_float32(layer: Layer) -> bool:
    return not getattr(layer, _MAY_CAST)


@untraced
def amp_dtype() -> str | None:
    """The dtype of the enclosing `paddle.amp.auto_cast`, if there is one."""
    state = _amp_state()
    # Outside it the dtype is float32, which is much quicker to ask for than the level.
    if state is None or state._amp_dtype == "float32" or state._amp_level not in _CASTING_LEVELS:
        return None
    return state._amp_dtype


@untraced
def auto_cast(*tensors: Any) -> list[Any]:
    """The tensors, in `amp_dtype` if there is one."""
    dtype = amp_dtype()
    return list(tensors) if dtype is None else [_cast(each, dtype) for each in tensors]


def _cast(tensor: Any, dtype: str) -> Any:
    """Leaves None as it is, and likewise whatever the op will refuse."""
    try:
        present = float_name(tensor.dtype)
    except (AttributeError, ValueError):
        return tensor
    return tensor if present == dtype else tensor.astype(dtype)
