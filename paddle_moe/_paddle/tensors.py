"""A tensor's kind, memory and device. None of these functions runs a Paddle kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase

_GRAPH_VALUES = (paddle.static.Variable, paddle.pir.Value)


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


def is_filled(tensor: Tensor) -> bool:
    """Whether it holds memory. A parameter made under `LazyGuard` does not."""
    return tensor._is_initialized()


def unfilled_parameter(shape: Sequence[int], dtype: str) -> Tensor:
    return EagerParamBase(shape=list(shape), dtype=getattr(paddle, dtype), trainable=False)


def empty_on(place: Any, shape: Sequence[int], dtype: str) -> Tensor:
    """Before Paddle 3.2, `paddle.empty` knows only the current device."""
    return paddle._C_ops.empty(list(shape), getattr(paddle, dtype), place)


def random_seed() -> int:
    """A number from Paddle's generator for the CPU, which `paddle.seed` resets."""
    return int(paddle._C_ops.randint(1, 2**31 - 1, [1], paddle.int64, paddle.CPUPlace()).item())


def awaits_initializer(tensor: Tensor) -> bool:
    return bool(getattr(tensor, "_init_func", None))


def drop_initializer(parameter: Tensor) -> None:
    """Keeps a later `initialize()` from overwriting its values."""
    parameter._init_func = None


def share_memory(source: Tensor, target: Tensor) -> None:
    source._share_buffer_to(target)


def shares_memory(a: Tensor, b: Tensor) -> bool:
    return a._is_shared_buffer_with(b)


def over_storage(storage: Any) -> Tensor:
    """A tensor that uses the memory of another's `get_tensor()`."""
    tensor = Tensor()
    tensor.get_tensor()._share_data_with(storage)
    return tensor


def entry_of(tensor: Tensor, index: int) -> Tensor:
    """tensor[index : index + 1], in the same memory."""
    return tensor._slice(index, index + 1)


def host_copy_of_entry(tensor: Tensor, index: int) -> Tensor:
    """For `numpy()`, which on a view would copy all of the memory that the view lies in."""
    return entry_of(tensor, index)._copy_to(paddle.CPUPlace(), True)


def wants_gradient(tensor: Any) -> bool:
    """Whether an eager op would record a gradient for it."""
    return isinstance(tensor, Tensor) and not tensor.stop_gradient and paddle.is_grad_enabled()


def moved(tensor: Tensor, place: Any) -> Tensor:
    """The tensor itself if it is there already, or else a copy."""
    return tensor if tensor.place._equals(place) else tensor._copy_to(place, True)
