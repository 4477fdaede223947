"""Sums over the ranks of a tensor group, in the forward pass or in the backward pass.

Every rank has the same tokens, so with none they all skip the collective, which Paddle 2.6 could
not run.
"""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, distributed
from paddle.autograd import PyLayer
from paddle.distributed.communication.group import Group

from .._paddle.tensors import over_storage, wants_gradient
from .._paddle.training import without_amp
from ._passes import BackwardPasses


def sum_parts(group: Group, part: Tensor, added_elsewhere: Tensor | None = None) -> Tensor:
    """The sum of the ranks' parts, which may take the memory of this one.

    `added_elsewhere` is a tensor that every rank has, and that another rank added to its part.
    """
    if group.nranks == 1 or 0 in part.shape:
        return part
    terms = [part, added_elsewhere] if wants_gradient(added_elsewhere) else [part]
    if not wants_gradient(terms[-1]):
        return _all_reduce(group, part)
    passes = BackwardPasses("a tensor_group")
    return passes.guard(_SumForward.apply(group, passes, *terms))


def with_summed_gradients(group: Group, tensors: dict[str, Any]) -> dict[str, Any]:
    """Views of tensors that every rank has, but of whose gradients it computes only a part.

    One node sums all the gradients, so the ranks' collectives cannot come in different orders.
    """
    wanting = {name: each for name, each in tensors.items() if wants_gradient(each)}
    is_empty = any(isinstance(each, Tensor) and 0 in each.shape for each in tensors.values())
    if group.nranks == 1 or is_empty or not wanting:
        return tensors
    views = _SumBackward.apply(group, *wanting.values())
    return tensors | dict(
        zip(wanting, [views] if isinstance(views, Tensor) else views, strict=True)
    )


def standing_in(zeros: Tensor, tensor: Tensor) -> Tensor | None:
    """For a term that another rank adds: zeros whose gradient goes to `tensor`, if it wants one."""
    return _StandIn.apply(zeros, tensor) if wants_gradient(tensor) else None


def _all_reduce(group: Group, tensor: Tensor) -> Tensor:
    """In place where it can be, so nothing else may need the tensor's values."""
    if group.backend != "GLOO":
        distributed.stream.all_reduce(tensor, group=group, use_calc_stream=True)
        return tensor
    with without_amp():  # Gloo cannot sum half precision.
        wide = tensor if tensor.dtype == paddle.float32 else tensor.astype("float32")
        distributed.all_reduce(wide, group=group)
        return wide if wide is tensor else wide.astype(tensor.dtype)


def _view(tensor: Tensor) -> Tensor:
    """A PyLayer that returned its input, even detached, would count as changing it in place."""
    return over_storage(tensor.get_tensor())


class _SumForward(PyLayer):
    @staticmethod
    def forward(context: Any, group: Group, passes: BackwardPasses, *terms: Tensor) -> Tensor:
        context.passes = passes
        context.wanted = [not each.stop_gradient for each in terms]
        return _all_reduce(group, _view(terms[0]))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        context.passes.has_run = True
        return tuple(gradient if wanted else None for wanted in context.wanted)


class _SumBackward(PyLayer):
    @staticmethod
    def forward(context: Any, group: Group, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.group = group
        return tuple(map(_view, tensors))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return tuple(_all_reduce(context.group, each) for each in gradients)


class _StandIn(PyLayer):
    @staticmethod
    def forward(context: Any, zeros: Tensor, _tensor: Tensor) -> Tensor:
        return _view(zeros)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient
