"""Differentiable steps that every rank takes alike, whether or not it has rows.

Each rank's backward pass must reach its collectives in the same order. Paddle skips or refuses
empty tensors here and there, so between these steps a blank row stands in for none.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.distributed.communication.group import Group

from .._paddle.training import without_amp
from ._transport import all_to_all


def reshaped(tensor: Tensor, shape: list[int]) -> Tensor:
    """Between an empty tensor and a blank row, the result and the gradient are zeros."""
    return _Reshape.apply(tensor, shape)


def exchanged(group: Group, counts: np.ndarray, *tensors: Tensor) -> tuple[Tensor, ...]:
    """`all_to_all` of each tensor. The gradients take the way back."""
    if group.nranks == 1:
        return tensors
    results = _Exchange.apply(group, counts, *tensors)
    return results if isinstance(results, tuple) else (results,)


def _reshape(tensor: Tensor, shape: list[int]) -> Tensor:
    if 0 in shape:
        # From a PyLayer, Paddle 2.6 passes on only a tensor that has memory.
        blank = paddle.zeros([max(size, 1) for size in shape], tensor.dtype)
        return blank[tuple(slice(size) for size in shape)]
    if 0 in tensor.shape:
        return paddle.zeros(shape, tensor.dtype)
    # Reshaping to the same shape returns the input, which a PyLayer takes for work in place.
    return tensor.unsqueeze(0).reshape(shape)


class _Reshape(PyLayer):
    @staticmethod
    def forward(context: Any, tensor: Tensor, shape: list[int]) -> Tensor:
        context.shape = tensor.shape
        return _reshape(tensor, shape)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        with without_amp():
            return _reshape(gradient, context.shape)


def _exchange(group: Group, counts: np.ndarray, rows: Tensor) -> Tensor:
    width = rows.shape[1]
    sent = rows if counts[group.rank].any() else paddle.empty([0, width], rows.dtype)
    received = all_to_all(group, _contiguous(sent), counts)
    return received if received.shape[0] else paddle.zeros([1, width], rows.dtype)


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else tensor.contiguous()


def _exchange_back(group: Group, counts: np.ndarray, gradient: Tensor) -> Tensor:
    """With `create_graph`, the result must still lead to the ops, which refuse a second pass."""
    if paddle.is_grad_enabled():
        return exchanged(group, counts, gradient)[0]
    return _exchange(group, counts, gradient)


class _Exchange(PyLayer):
    @staticmethod
    def forward(
        context: Any, group: Group, counts: np.ndarray, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        context.group, context.counts = group, counts
        context.frozen = [tensor.stop_gradient for tensor in tensors]
        results = tuple(_exchange(group, counts, tensor) for tensor in tensors)
        context.mark_non_differentiable(
            *(result for result, frozen in zip(results, context.frozen, strict=True) if frozen)
        )
        return results

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        with without_amp():
            return tuple(
                None if frozen else _exchange_back(context.group, context.counts.T, gradient)
                for gradient, frozen in zip(gradients, context.frozen, strict=True)
            )
