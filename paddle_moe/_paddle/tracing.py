"""Static graphs, and the two tracers of `to_static`: AST, and SOT, which may break its graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar

import paddle
from paddle.base.dygraph.base import _convert_into_variable
from paddle.jit.dy2static.program_translator import ProgramTranslator, _program_hash
from paddle.jit.sot.psdb import in_sot
from paddle.jit.sot.utils import no_eval_frame

__all__ = [
    "always_eager",
    "detached",
    "in_pir_mode",
    "in_sot",
    "keeps_defaults",
    "traced_parameters",
    "untraced",
]

# Paddle 3's graphs are PIR. Those of Paddle 2.6 are programs of `Variable`s.
in_pir_mode = paddle.framework.in_pir_mode
_marker: Any = getattr(paddle.jit, "marker", None)
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Paddle never frees a PyLayer that has run. Ours all refer to this file, and it to Paddle's groups,
# whose store's thread would then outlive Python and could crash rank 0. At exit Python empties each
# module that something still holds, so holding this one frees the groups.
_groups_module = import_module("paddle.distributed.communication.group")


def _hidden_from_sot(function: Any) -> Any:
    return functools.wraps(function)(no_eval_frame(function))


def untraced(function: Any) -> Any:
    """Marks a function that `to_static` must run as it is. A bare op call breaks an SOT graph.

    SOT finds the tensors among its arguments in lists, tuples and dicts, but not in other objects.
    """
    if _marker:
        return _marker.unified(function)
    # Paddle 2.6's SOT ignores `not_to_static`, and miscompiles starred and keyword-only arguments.
    return paddle.jit.not_to_static(_hidden_from_sot(function))


def keeps_defaults(function: _Function) -> _Function:
    """Marks a function with keyword-only defaults, which Paddle 3.0's AST tracer would drop.

    That tracer then runs it as it is, but SOT still traces it.
    """
    return paddle.jit.not_to_static(function)


def always_eager(function: Any) -> Any:
    """Marks a function at which SOT must break its graph."""
    function = _hidden_from_sot(function)
    return _marker.force_dynamic(function) if hasattr(_marker, "force_dynamic") else function


def detached(value: Any) -> Any:
    """For a static graph, where `detach` has no bfloat16 kernel and crashes on a parameter."""
    view = paddle.reshape(_convert_into_variable(value), [0] * len(value.shape))
    view.stop_gradient = True
    return view


def traced_parameters() -> list[paddle.Tensor]:
    """The eager parameters that the graph which is being traced has read so far."""
    if not in_pir_mode():
        recorder = ProgramTranslator.get_instance()._params_recorder
    else:
        home = "pir_dy2static" if find_spec("paddle.jit.pir_dy2static") else "dy2static"
        recorder = import_module(f"paddle.jit.{home}.parameter_recorder")._global_parameter_recorder
    return list(recorder.params_dict.get(_program_hash(paddle.static.default_main_program()), ()))
