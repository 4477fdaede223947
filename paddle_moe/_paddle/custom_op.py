"""The ways to run a registered op. Each takes its inputs in order, and its two lists of options."""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import paddle
from paddle import Tensor
from paddle.base.layer_helper import LayerHelper
from paddle.utils.cpp_extension.extension_utils import parse_op_info

from .tracing import detached, in_pir_mode

DirectCall = Callable[[Sequence[Any], Sequence[int], Sequence[float]], list[Tensor] | None]
_Result = TypeVar("_Result")

_threads_inside: set[int] = set()
_exiting_thread: int | None = None


def declared_inputs(op: str) -> dict[str, bool]:
    """Each input's name, in order, and whether it is optional."""
    return {each.partition("@")[0]: "@OPTIONAL" in each for each in parse_op_info(op)[0]}


def declared_outputs(op: str) -> list[str]:
    return list(parse_op_info(op)[2])


def bind_direct(library_path: str, op: str) -> DirectCall:
    """The op's C++ function, without Paddle's dispatch. See custom_ops/binding/direct_call.cc.

    It is for eager mode. It does nothing and returns None unless the inputs are dense, contiguous
    and filled tensors, none of which has its gradient recorded.
    """
    library = ctypes.PyDLL(library_path)  # It is already loaded, so this opens no second copy.
    entry = getattr(library, "paddle_moe_bind", None)
    if entry is None:  # The library was built without Python's headers.
        return decline
    atexit.register(library.paddle_moe_finish_calls)  # Running it more than once is harmless.
    entry.argtypes, entry.restype = (ctypes.c_char_p, ctypes.py_object), ctypes.py_object
    return entry(op.encode(), paddle.is_grad_enabled) or decline


def decline(*_: Any) -> None:
    return None


def run(
    op: str, inputs: Sequence[Any], ints: Sequence[int], floats: Sequence[float]
) -> list[Tensor]:
    """Runs the op through Paddle's dispatch, or adds it to the static graph."""
    options = list(ints), list(floats)
    if paddle.in_dynamic_mode():
        given = map(_constant_if_index, inputs)
        return before_exit(paddle.base.core.eager._run_custom_op, op, *given, *options)
    # SOT makes an int symbolic once it varies between layers. That would abort the op, whereas
    # after a TypeError SOT tries again with constants.
    if not all(isinstance(each, int) for each in ints):
        raise TypeError(f"the options of {op} must be ints, not values of the traced graph")
    if in_pir_mode():
        return list(paddle._C_ops._run_custom_op(op, *inputs, *options))
    return _append_to_program(op, inputs, options)


def _constant_if_index(tensor: Tensor | None) -> Tensor | None:
    """`paddle.topk`'s ids want a gradient, for which the backward pass would stop and wait."""
    if tensor is None or tensor.stop_gradient or tensor.dtype not in (paddle.int32, paddle.int64):
        return tensor
    return tensor.detach()


def _append_to_program(op: str, inputs: Sequence[Any], options: Sequence[Any]) -> list[Any]:
    """For the static graphs of Paddle 2.6."""
    input_names, attribute_names, output_names = parse_op_info(op)
    if not all(each is None or each.stop_gradient for each in inputs):
        inputs = [_with_gradient(each) for each in inputs]
    helper = LayerHelper(op)
    outputs = {name: helper.create_variable(dtype="float32") for name in output_names}
    helper.append_op(
        type=op,
        inputs={n: each for n, each in zip(input_names, inputs, strict=True) if each is not None},
        outputs=outputs,
        attrs=dict(zip(attribute_names, options, strict=True)),
    )
    return list(outputs.values())


def _with_gradient(variable: Any) -> Any:
    """Paddle 2.6 cannot run a gradient op with an output left out, so a frozen input is replaced by
    a view whose gradient goes nowhere."""
    dtypes = (paddle.float32, paddle.float16, paddle.bfloat16, paddle.uint8)  # Quantised is uint8.
    if variable is None or not variable.stop_gradient or variable.dtype not in dtypes:
        return variable
    view = detached(variable)
    view.stop_gradient = view.persistable = False
    return view


def before_exit(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Calls a function that enters Paddle's eager dispatch, in a way that lets the program end.

    The dispatch aborts the process if a daemon thread returns from an op after Python has begun to
    shut down. So the exit waits for the threads that are inside, and ends those that come later.
    """
    thread = threading.get_ident()
    try:
        _threads_inside.add(thread)
        if _exiting_thread not in (None, thread):
            raise SystemExit  # This ends only the thread, and prints nothing.
        return function(*arguments)
    finally:
        _threads_inside.discard(thread)


@atexit.register
def _finish_calls() -> None:
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    while _threads_inside:
        time.sleep(0.001)


os.register_at_fork(after_in_child=_threads_inside.clear)
