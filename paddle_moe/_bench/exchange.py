"""The ops around expert parallelism's all-to-all, in one process that receives its own message."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from paddle import Tensor

from .. import ops
from .._dtypes import float_name, to_numpy, to_tensor
from ..ops._exchange import pack_tokens, plan_exchange, sum_results, unpack_tokens
from .cases import Shape, Trial
from .data import Source, checked_rows, expert_bias, worst_error

OPS = ("pack", "unpack", "sum-results")
_RANKS = 8  # or one for each expert
_BATCHES = 8


class _Batch:
    def __init__(self, x: Tensor, logits: Tensor, shape: Shape) -> None:
        weights, ids = ops.route(logits, shape.top_k)
        ranks = min(_RANKS, shape.experts)
        like_x = {"hidden_size": shape.hidden, "dtype": float_name(x.dtype)}
        plan = plan_exchange(ids, num_experts=shape.experts, ranks=ranks)
        self.copies = (to_numpy(plan.positions) >= 0).sum(axis=1, keepdims=True)  # of each token
        pack = partial(
            pack_tokens, x, ids, weights, plan, shape.experts, int(self.copies.sum()) + ranks
        )
        message = pack()
        unpack = partial(unpack_tokens, message, False, top_k=shape.top_k, **like_x)
        self.calls: dict[str, Callable[[], object]] = {"pack": pack, "unpack": unpack}
        self.calls["sum-results"] = self.sum = partial(sum_results, unpack()[0], plan, None)
        self.message_bytes = 4 * message.shape[0] * message.shape[1]


class ExchangeWorkload:
    """Each op is checked by the result of all three: a token times the ranks that it went to."""

    def __init__(self, op: str, shape: Shape, source: Source, skew: float) -> None:
        self.op, self.shape, self.source = op, shape, source
        self.bias = expert_bias(shape.experts, skew)

    def trial(self, tokens: int) -> Trial:
        copies, exact_x = self.source.copies(_BATCHES, tokens, self.shape.hidden)
        batches = [
            _Batch(x, to_tensor(self.source.logits(tokens, self.bias)), self.shape) for x in copies
        ]
        first, checked = batches[0], checked_rows(tokens)
        expected = first.copies[checked] * exact_x[checked].astype(np.float64)
        row_bytes = self.shape.hidden * self.source.itemsize
        message = float(np.mean([each.message_bytes for each in batches]))
        results = row_bytes * float(np.mean([each.copies.sum() for each in batches]))
        moved = {
            "pack": tokens * row_bytes + message,
            "unpack": 2 * message,
            "sum-results": results + tokens * row_bytes,
        }[self.op]
        calls = [each.calls[self.op] for each in batches]
        trial = Trial(calls, worst_error(first.sum(), checked, expected), 0, moved, copies=True)
        trial.operands = partial(dict, size=int(moved) // 2, count=_BATCHES)
        return trial
