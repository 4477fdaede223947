"""Mixed precision, optimisers and Fleet."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed import fleet
from paddle.nn import Layer
from paddle.nn.clip import ClipGradBase

from . import IS_PADDLE_2
from .tracing import untraced

_core: Any = paddle.base.core
# This flag lets `paddle.amp.decorate` cast a layer. Paddle 2.6 misspells it.
_MAY_CAST = "_cast_to_low_precison" if IS_PADDLE_2 else "_cast_to_low_precision"
_amp_state = paddle.base.framework._dygraph_tracer if IS_PADDLE_2 else _core._get_amp_attrs
_held_state = _amp_state()  # While it lives, pybind11 need not wrap the state anew for each call.
_CASTING_LEVELS = (_core.AmpLevel.O1, _core.AmpLevel.O2)


@untraced
def amp_dtype() -> str | None:
    """The dtype of the enclosing `paddle.amp.auto_cast`, if there is one."""
    state = _amp_state()
    # Outside it the dtype is float32, which is much quicker to ask for than the level.
    if state is None or state._amp_dtype == "float32" or state._amp_level not in _CASTING_LEVELS:
        return None
    return state._amp_dtype


def without_amp() -> AbstractContextManager[None]:
    """At O2, even a reshape or a concat would round its input to half precision."""
    return paddle.amp.auto_cast(False)


def keep_float32(layer: Layer) -> None:
    setattr(layer, _MAY_CAST, False)


def keeps_float32(layer: Layer) -> bool:
    return not getattr(layer, _MAY_CAST)


def save_dtypes(layer: Layer) -> list[str]:
    """Each `save_dtype` of `amp.decorate`. Its hook casts all floats of the layer's state dict."""
    hooks = layer._state_dict_hooks.values()
    return [hook._save_dtype for hook in hooks if hasattr(hook, "_save_dtype")]


def optimized_parameters(optimizer: paddle.optimizer.Optimizer) -> list[Tensor]:
    return [
        parameter
        for group in getattr(optimizer, "_parameter_list", None) or ()
        for parameter in (group["params"] if isinstance(group, dict) else [group])
    ]


def hybrid_groups() -> Any:
    """Fleet's groups of ranks, or None before `fleet.init`."""
    return getattr(fleet.fleet, "_hcg", None)


class GradientClip(ClipGradBase):
    """A base for an optimiser's `grad_clip` in eager mode."""

    def _clipped(self, pairs: list[tuple[Tensor, Any]]) -> list[tuple[Tensor, Tensor]]:
        """Takes and returns each parameter with its gradient."""
        raise NotImplementedError

    @paddle.no_grad()
    def _dygraph_clip(self, pairs: list[tuple[Tensor, Any]]) -> list[tuple[Tensor, Tensor]]:
        return self._clipped(pairs)
