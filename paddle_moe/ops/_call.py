"""Calls a registered op in whichever mode Paddle is in."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.dygraph.base import _convert_into_variable
from paddle.base.layer_helper import LayerHelper
from paddle.utils.cpp_extension.extension_utils import parse_op_info

from ..build._library import load_ops
from ._direct import DirectCall, bind
from ._dispatch import dispatch

_PREFIX = "static_op_paddle_moe_"
_GRAPH_VALUES = (paddle.static.Variable, paddle.pir.Value)


def _hidden_from_sot(function: Any) -> Any:
    from paddle.jit.sot.utils import no_eval_frame

    return functools.wraps(function)(no_eval_frame(function))


def _untraced_in_paddle_2(function: Any) -> Any:
    """Its SOT ignores `not_to_static`, and miscompiles starred and keyword-only arguments."""
    return paddle.jit.not_to_static(_hidden_from_sot(function))


# Marks a function that to_static must run as it is, not trace: a bare op call breaks an SOT graph.
untraced = paddle.jit.marker.unified if hasattr(paddle.jit, "marker") else _untraced_in_paddle_2


def always_eager(function: Any) -> Any:
    """Marks a function at which SOT must break its graph."""
    function = _hidden_from_sot(function)
    mark = getattr(getattr(paddle.jit, "marker", None), "force_dynamic", None)
    return mark(function) if mark else function


@untraced
def call_op(
    name: str,
    inputs: Sequence[Tensor | None],
    int_options: Sequence[int],
    float_options: Sequence[float] = (),
) -> list[Tensor]:
    eager = paddle.in_dynamic_mode()
    if eager and (outputs := direct_op(name)(inputs, int_options, float_options)) is not None:
        return outputs
    check_tensors(name, inputs)
    if eager:
        run, given = paddle.base.core.eager._run_custom_op, map(_constant_if_index, inputs)
        return dispatch(run, _PREFIX + name, *given, int_options, float_options)
    # SOT makes an int symbolic once it varies between layers. That would abort the op, whereas
    # after a TypeError SOT tries again with constants.
    if not all(isinstance(each, int) for each in int_options):
        raise TypeError(f"the options of {name} must be ints, not values of the traced graph")
    op, options = _PREFIX + name, (list(int_options), list(float_options))
    if paddle.framework.in_pir_mode():
        return list(paddle._C_ops._run_custom_op(op, *inputs, *options))
    return _append_to_program(op, inputs, options)


def _constant_if_index(tensor: Tensor | None) -> Tensor | None:
    """`paddle.topk`'s ids want a gradient, for which the backward pass would stop and wait."""
    if tensor is None or tensor.stop_gradient or tensor.dtype not in (paddle.int32, paddle.int64):
        return tensor
    return tensor.detach()


@functools.cache
def direct_op(name: str) -> DirectCall:
    """For dynamic mode. Takes the inputs and the two lists of options, and returns the outputs.

    It does nothing and returns None unless the inputs are dense, contiguous and filled tensors,
    none of which has its gradient recorded.
    """
    return bind(_PREFIX + name)


@functools.cache
def declared_inputs(name: str) -> list[tuple[str, bool]]:
    """Each input's name, and whether it is optional."""
    load_ops()
    inputs = parse_op_info(_PREFIX + name)[0]
    return [(each.partition("@")[0], "@OPTIONAL" in each) for each in inputs]


@functools.cache
def _places(name: str) -> tuple[list[int], list[int]]:
    """Those of the required inputs, and those of the optional ones."""
    inputs = list(enumerate(declared_inputs(name)))
    return (
        [place for place, (_, optional) in inputs if not optional],
        [place for place, (_, optional) in inputs if optional],
    )


def check_tensors(op: str, inputs: Sequence[Any]) -> None:
    """This cannot wait until the op refuses: a None or a tensor that is not dense crashes Paddle,
    and an unfilled option passes."""
    required, optional = _places(op)
    for place in required:
        if not _is_dense(inputs[place]):
            return _check_in_full(op, inputs)
    for place in optional:
        given = inputs[place]
        if given is not None and not (_is_dense(given) and given._is_initialized()):
            return _check_in_full(op, inputs)
    return None


def _is_dense(given: Any) -> bool:
    return isinstance(given, Tensor) and given.is_dense()


def check_tensor(name: str, given: Any) -> None:
    """Refuses all but a dense tensor, or in a static graph the value that stands for one."""
    if isinstance(given, Tensor):
        is_dist, is_dense = given.is_dist(), given.is_dense()
    elif paddle.in_dynamic_mode() or not isinstance(given, _GRAPH_VALUES):
        raise TypeError(f"{name} must be a paddle.Tensor, got {type(given).__name__}")
    elif isinstance(given, paddle.static.Variable):
        is_dist, is_dense = False, given.type != paddle.base.core.VarDesc.VarType.SPARSE_COO
    else:
        is_dist, is_dense = given.is_dist(), given.is_dense_tensor_type()
    if is_dist:
        raise TypeError(
            f"{name} must be a dense tensor, got an auto-parallel one: pass this rank's part, and "
            "spread experts with expert_group"
        )
    if not is_dense:
        raise TypeError(f"{name} must be a dense tensor, got a sparse one: call to_dense() on it")


def _check_in_full(op: str, inputs: Sequence[Any]) -> None:
    eager = paddle.in_dynamic_mode()
    for (name, optional), given in zip(declared_inputs(op), inputs, strict=True):
        if optional and given is None:
            continue
        check_tensor(name, given)
        if optional and eager and not given._is_initialized():
            _check_may_be_left_out(name, given, inputs)


def _check_may_be_left_out(name: str, tensor: Tensor, inputs: Sequence[Any]) -> None:
    """Paddle hands the op an optional input that holds no memory as if it were None."""
    if 0 not in tensor.shape:
        raise ValueError(
            f"{name} holds no data: it was made under LazyGuard and never filled, or was freed"
        )
    others = (each for each in inputs if each is not None and each is not tensor)
    if not any(0 in each.shape for each in others):
        raise ValueError(f"{name} must be None or match the other inputs, got {list(tensor.shape)}")


def _append_to_program(op: str, inputs: Sequence[Any], options: Sequence[Any]) -> list[Any]:
    """The static graphs of Paddle 2.6."""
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
    floats = (paddle.float32, paddle.float16, paddle.bfloat16)
    if variable is None or not variable.stop_gradient or variable.dtype not in floats:
        return variable
    view = detached(variable)
    view.stop_gradient = view.persistable = False
    return view


def detached(value: Any) -> Any:
    """In a static graph, where detach() has no bfloat16 kernel and crashes on a parameter."""
    view = paddle.reshape(_convert_into_variable(value), [0] * len(value.shape))
    view.stop_gradient = True
    return view
