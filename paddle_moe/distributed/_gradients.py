"""Gradients of parameters that differ from rank to rank."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, distributed
from paddle.nn import Layer

from .._paddle.training import GradientClip, hybrid_groups
from ..ops._arguments import positive_float
from ._partition import check_group


class _Color(dict[str, Any]):
    def __deepcopy__(self, memo: dict[int, Any]) -> _Color:
        """Copying a parameter copies its attributes, but a group cannot be copied."""
        return self


def mark_as_expert(parameter: Tensor) -> None:
    """Tells Paddle's wrappers and PaddleFormers' trainer not to average it over ranks."""
    if _is_expert(parameter):
        return  # Paddle 3.3 refuses a second color.
    parameter.no_sync = parameter.expert = parameter.is_distributed = parameter.is_moe_param = True
    parameter.color = _Color(color="moe_expert")
    hybrid = hybrid_groups()
    if hasattr(hybrid, "get_moe_sharding_parallel_group"):
        parameter.color["group"] = hybrid.get_moe_sharding_parallel_group()


def mark_as_slice(parameter: Tensor, axis: int) -> None:
    """As Fleet marks the weights of its own tensor-parallel layers."""
    parameter.is_distributed, parameter.split_axis = True, axis


def _is_expert(parameter: Tensor) -> bool:
    return bool(getattr(parameter, "expert", False))


@paddle.no_grad()
def average_expert_gradients(model: Layer, expert_group: Any, replica_group: Any = None) -> None:
    """Does for the experts what `paddle.DataParallel` does for the other parameters.

    An expert's gradient is a sum over the losses of its group's ranks. This makes it their mean,
    in place. Call it once before each optimiser step, unless a trainer scales it for you.

    Args:
        replica_group: with several expert groups, the ranks that hold the same experts as this
            one. The mean is then over their groups too.
    """
    if not isinstance(model, Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, got {type(model).__name__}")
    ranks = check_group("expert_group", expert_group).nranks
    replicas = 1 if replica_group is None else check_group("replica_group", replica_group).nranks
    if replicas > 1 and len(set(replica_group.ranks) & set(expert_group.ranks)) > 1:
        raise ValueError(
            f"replica_group must share only this rank with expert_group {expert_group.ranks}, "
            f"got {replica_group.ranks}"
        )
    experts = list(filter(_is_expert, model.parameters()))
    if not experts:
        raise ValueError("model has no sharded experts: pass expert_group to its layers")
    for parameter in experts:
        gradient = parameter.main_grad if hasattr(parameter, "main_grad") else parameter.grad
        if gradient is None:
            continue
        mean = gradient.astype("float32") / (ranks * replicas)  # Gloo overflows in float16
        if replicas > 1:
            distributed.all_reduce(mean, group=replica_group)
        gradient.copy_(mean.astype(gradient.dtype), False)


class ClipGradByGlobalNorm(GradientClip):
    """`paddle.nn.ClipGradByGlobalNorm` with every rank's experts, or slices, in the norm.

    Paddle's own would see only this rank's, and so scale the shared parameters' gradients
    differently on each. The norm is summed in float32, whatever the gradients' dtypes.

    Args:
        tensor_group: the ranks that divide every other parameter which is `is_distributed`, so
            those of Fleet's tensor-parallel layers too.
    """

    def __init__(
        self, clip_norm: float, expert_group: Any = None, *, tensor_group: Any = None
    ) -> None:
        super().__init__()
        self.clip_norm = positive_float("clip_norm", clip_norm)
        if expert_group is None and tensor_group is None:
            raise TypeError("ClipGradByGlobalNorm needs an expert_group or a tensor_group")
        groups = {"expert_group": expert_group, "tensor_group": tensor_group}
        self._groups = {n: check_group(n, each) for n, each in groups.items() if each is not None}

    def __str__(self) -> str:
        return f"Gradient Clip By GlobalNorm over all experts, global_norm={self.clip_norm:f}"

    def _clipped(self, pairs: list[tuple[Tensor, Any]]) -> list[tuple[Tensor, Tensor]]:
        pairs = [(parameter, gradient) for parameter, gradient in pairs if gradient is not None]
        by_group: dict[str | None, list[Tensor]] = {name: [] for name in (*self._groups, None)}
        for parameter, gradient in pairs:
            if getattr(parameter, "need_clip", True):
                by_group[self._divider(parameter)].append(gradient)
        squares = {name: _sum_of_squares(gradients) for name, gradients in by_group.items()}
        for name, group in self._groups.items():
            if group.nranks > 1:
                distributed.all_reduce(squares[name], group=group)
        norm = paddle.add_n(list(squares.values())).sqrt()
        scale = self.clip_norm / norm.clip(min=self.clip_norm)
        return [
            (parameter, _scaled(g, scale) if getattr(parameter, "need_clip", True) else g)
            for parameter, g in pairs
        ]

    def _divider(self, parameter: Tensor) -> str | None:
        """The name of the group whose ranks each hold a part of it."""
        if _is_expert(parameter):
            if "expert_group" not in self._groups:
                raise ValueError(
                    f"{parameter.name} holds only this rank's experts: pass expert_group"
                )
            return "expert_group"
        is_slice = "tensor_group" in self._groups and getattr(parameter, "is_distributed", False)
        return "tensor_group" if is_slice else None


def _sum_of_squares(gradients: list[Tensor]) -> Tensor:
    squares = (gradient.astype("float32").square().sum() for gradient in gradients)
    return sum(squares, paddle.zeros([1], "float32"))


def _scaled(gradient: Tensor, scale: Tensor) -> Tensor:
    return (gradient.astype("float32") * scale).astype(gradient.dtype)
