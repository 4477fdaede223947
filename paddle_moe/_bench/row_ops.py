"""The ops that only move rows. Their bytes are x once, and each of its K rows once."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import paddle

from .. import ops
from .._dtypes import to_numpy, to_tensor
from .cases import Shape, Trial
from .data import Source, checked_rows, expert_bias, worst_error

Call = Callable[[], paddle.Tensor]

_BATCHES = 8


class _Batch:
    """Tokens, their routing, and their rows in each layout. Each op is a method that returns its
    call, the rows of its result to check, and their values."""

    def __init__(
        self, x: paddle.Tensor, exact_x: np.ndarray, logits: paddle.Tensor, top_k: int
    ) -> None:
        self.x = x
        self.counts, self.weights, self.ids, self.offsets = ops.top_k_gating(logits, top_k)
        self.tokens = checked_rows(x.shape[0])
        self.exact_x = exact_x[self.tokens].astype(np.float64)
        counts, ids, offsets = map(to_numpy, (self.counts, self.ids, self.offsets))
        self.capacity = int(counts.max())
        last = self.tokens, -1  # the checked tokens' last choices
        self.slots = (np.cumsum(counts) - counts)[ids[last]] + offsets[last]
        self.masked_slots = ids[last] * self.capacity + offsets[last]
        self.exact_weights = to_numpy(self.weights)[self.tokens].astype(np.float64)
        self.summed = self.tokens, self.exact_weights.sum(axis=1, keepdims=True) * self.exact_x

    def permute(self) -> tuple[Call, np.ndarray, np.ndarray]:
        return lambda: ops.permute(self.x, self.ids)[0], self.slots, self.exact_x

    def unpermute(self) -> tuple[Call, np.ndarray, np.ndarray]:
        return partial(ops.unpermute, *ops.permute(self.x, self.ids), self.weights), *self.summed

    def unpermute_backward(self) -> tuple[Call, np.ndarray, np.ndarray]:
        arguments = self.x, *ops.permute(self.x, self.ids), self.weights
        expected = self.exact_weights[:, -1:] * self.exact_x
        return lambda: ops.unpermute_backward(*arguments)[0], self.slots, expected

    def _scatter(self) -> tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor]:
        return ops.moe_scatter(self.x, self.counts, self.ids, self.offsets)

    def scatter(self) -> tuple[Call, np.ndarray, np.ndarray]:
        return lambda: self._scatter()[0], self.slots, self.exact_x

    def gather(self) -> tuple[Call, np.ndarray, np.ndarray]:
        rows, _, slots = self._scatter()
        return partial(ops.moe_gather, rows, self.weights, slots), *self.summed

    def _mask(self) -> tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor]:
        return ops.moe_deepgemm_permute(self.x, self.ids, self.counts.shape[0], self.capacity)

    def deepgemm_permute(self) -> tuple[Call, np.ndarray, np.ndarray]:
        return lambda: self._mask()[0], self.masked_slots, self.exact_x

    def deepgemm_depermute(self) -> tuple[Call, np.ndarray, np.ndarray]:
        rows, _, positions = self._mask()
        return partial(
            ops.moe_deepgemm_depermute, rows, positions, self.ids, self.weights
        ), *self.summed


OPS = {
    "permute": _Batch.permute,
    "unpermute": _Batch.unpermute,
    "unpermute-backward": _Batch.unpermute_backward,
    "scatter": _Batch.scatter,
    "gather": _Batch.gather,
    "deepgemm-permute": _Batch.deepgemm_permute,
    "deepgemm-depermute": _Batch.deepgemm_depermute,
}


class RowWorkload:
    def __init__(self, op: str, shape: Shape, source: Source, skew: float) -> None:
        self.op, self.shape, self.source = op, shape, source
        self.bias = expert_bias(shape.experts, skew)

    def trial(self, tokens: int) -> Trial:
        hidden, top_k = self.shape.hidden, self.shape.top_k
        copies, exact_x = self.source.copies(_BATCHES, tokens, hidden)
        logits = [to_tensor(self.source.logits(tokens, self.bias)) for _ in copies]
        batches = [_Batch(x, exact_x, each, top_k) for x, each in zip(copies, logits, strict=True)]
        prepared = [OPS[self.op](batch) for batch in batches]
        call, rows, expected = prepared[0]
        passes = 2 if self.op == "unpermute-backward" else 1  # it reads the rows, and writes theirs
        moved = (1 + passes * top_k) * tokens * hidden * self.source.itemsize
        error = worst_error(call(), rows, expected)
        trial = Trial([each[0] for each in prepared], error, 0, moved, copies=True)
        trial.operands = partial(dict, size=moved // 2, count=_BATCHES)
        return trial
