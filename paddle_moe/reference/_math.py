"""Small float64 helpers."""

from __future__ import annotations

import math

import numpy as np
from numpy import ndarray

Gradients = dict[str, ndarray]


def wide(array: ndarray) -> ndarray:
    return np.asarray(array, dtype=np.float64)


def sigmoid(x: ndarray) -> ndarray:
    return np.exp(-np.logaddexp(0, -x))


def softmax(x: ndarray) -> ndarray:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def log_scores(logits: ndarray, scoring: str) -> ndarray:
    """The scores' logarithms, up to a constant for each token."""
    if scoring == "sqrt_softplus":
        return np.where(logits < -40, logits, np.log(np.logaddexp(0, np.maximum(logits, -40)))) / 2
    return -np.logaddexp(0, -logits) if scoring == "sigmoid" else logits


def softmax_grad(dp: ndarray, p: ndarray) -> ndarray:
    return p * (dp - (dp * p).sum(axis=-1, keepdims=True))


def linear(x: ndarray, w: ndarray, bias: ndarray | None = None) -> ndarray:
    return wide(x) @ wide(w) + (0 if bias is None else wide(bias))


def best_first(scores: ndarray, count: int) -> ndarray:
    return np.argsort(-scores, axis=-1, kind="stable")[..., :count]


def as_matrix(array: ndarray) -> ndarray:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def zeros_like(**arrays: ndarray | None) -> Gradients:
    return {name: np.zeros(array.shape) for name, array in arrays.items() if array is not None}
