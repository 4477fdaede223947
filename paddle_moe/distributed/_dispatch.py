"""Sends each token once to each rank that holds one of its experts, and sums what comes back."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .. import ops
from .._dtypes import FLOATS, float_name, to_tensor
from .._paddle.tracing import always_eager
from .._paddle.training import without_amp
from ._exchange import exchanged, reshaped
from ._partition import Partition
from ._transport import all_gather

# Takes x, local expert ids and weights, and the number of pairs in the whole group.
LocalExperts = Callable[[Tensor, Tensor, Tensor, int], Tensor]


class _Call(NamedTuple):
    """What a rank tells the others of its call."""

    tokens: int
    hidden_size: int
    top_k: int
    num_experts: int
    dtype: int
    grad_enabled: int
    x_wants_grad: int
    weights_want_grad: int
    experts_want_grad: int


@always_eager
def run_across_ranks(
    partition: Partition,
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    experts: LocalExperts,
    experts_want_grad: bool,
) -> Tensor:
    """The tensors are those of `ops.fused_experts`, with ids that count all ranks' experts."""
    tokens, top_k = math.prod(x.shape[:-1]), expert_ids.shape[-1]
    dtype = list(FLOATS).index(float_name(x.dtype, "x"))
    sizes = tokens, x.shape[-1], top_k, partition.num_experts, dtype
    wanted = not x.stop_gradient, not weights.stop_gradient, experts_want_grad
    call = _Call(*sizes, paddle.is_grad_enabled(), *wanted)
    with without_amp():
        dispatch = _Dispatch(partition, call, expert_ids)
        received = dispatch.send(x, weights)
    y_rows = experts(*received, dispatch.total.tokens * top_k)
    with without_amp():
        return reshaped(dispatch.combine(y_rows), x.shape)


class _Dispatch:
    """One call's dispatch and combine. A rank with no tokens uses one token that has no expert."""

    def __init__(self, partition: Partition, call: _Call, expert_ids: Tensor) -> None:
        self.partition, self.pairs = partition, [max(call.tokens, 1), call.top_k]
        if call.tokens == 0:
            expert_ids = paddle.full(self.pairs, -1, "int32")
        expert_ids = expert_ids.detach().reshape(self.pairs)
        has_expert = (expert_ids >= 0) & (expert_ids < partition.num_experts)
        self.expert_ids = _or_none(has_expert, expert_ids)
        self.destinations = _without_repeats(_or_none(has_expert, partition.owners(expert_ids)))
        self.counts, self.total = _gather_counts(partition, self.destinations, call)

    def send(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The x, local expert ids and weights of the tokens that come to this rank."""
        partition, (tokens, top_k) = self.partition, self.pairs
        x, self.row_id_map = self._rows(reshaped(x, [tokens, x.shape[-1]]))
        weights, _ = self._rows(_float32(reshaped(weights, self.pairs)))
        # `permute` moves only floats. The ids count from 1, so a row of zeros has no expert.
        ids, _ = self._rows(_float32(self.expert_ids + 1))
        x = _wanting_grad(x, self.total.x_wants_grad)
        weights = _wanting_grad(weights, self.total.weights_want_grad)
        x, weights, ids = exchanged(partition.group, self.counts, x, weights, ids)

        ids = ids.detach().astype("int32") - (partition.held.start + 1)
        if top_k > partition.num_experts // partition.group.nranks:  # on every rank, or on none
            ids, weights = _by_expert(ids, weights, len(partition.held))
        return x, ids, weights

    def _rows(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        sent = int(self.counts[self.partition.rank].sum())
        return ops.permute(tensor, self.destinations, max(sent, 1))

    def combine(self, y_rows: Tensor) -> Tensor:
        y_rows = _wanting_grad(y_rows, self.total.experts_want_grad)
        (y_rows,) = exchanged(self.partition.group, self.counts.T, y_rows)
        return ops.unpermute(y_rows, self.row_id_map, top_k=self.pairs[1])


def _or_none(keep: Tensor, values: Tensor) -> Tensor:
    return paddle.where(keep, values, paddle.full_like(values, -1))


def _without_repeats(ranks: Tensor) -> Tensor:
    """ranks [T, K] with −1 for each repeat within a token."""
    ranks = paddle.sort(ranks, axis=1)
    is_first = paddle.arange(ranks.shape[1]) == 0
    return _or_none(is_first | (ranks != paddle.roll(ranks, 1, axis=1)), ranks)


def _by_expert(expert_ids: Tensor, weights: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Turns ids [R, K] into one choice for each local expert, because ops refuse a K above E."""
    each = paddle.arange(experts, dtype="int32").expand([expert_ids.shape[0], experts])
    chosen = expert_ids.unsqueeze(1) == each.unsqueeze(2)
    spread = weights.unsqueeze(1).expand(chosen.shape)
    summed = paddle.where(chosen, spread, paddle.zeros_like(spread)).sum(axis=2)
    return _or_none(chosen.any(axis=2), each), summed


def _float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == paddle.float32 else tensor.astype("float32")


def _wanting_grad(rows: Tensor, ranks_wanting_grad: int) -> Tensor:
    """A rank that wants no gradient must still take part in the others' exchange of theirs."""
    if ranks_wanting_grad and paddle.is_grad_enabled():
        rows.stop_gradient = False
    return rows


def _gather_counts(
    partition: Partition, destinations: Tensor, call: _Call
) -> tuple[np.ndarray, _Call]:
    """How many rows each rank sends to each, and the sum of their calls. This waits for the GPU."""
    size = partition.group.nranks
    sent = ops.count_load_(to_tensor(np.zeros(size, np.int64)), destinations)
    table = all_gather(partition.group, paddle.concat([sent, to_tensor(np.array(call, np.int64))]))
    calls = [_Call(*row) for row in table[:, size:].tolist()]
    settings: dict[str, list[object]] = {
        "H": [each.hidden_size for each in calls],
        "K": [each.top_k for each in calls],
        "E": [each.num_experts for each in calls],
        "dtype": [list(FLOATS)[each.dtype] for each in calls],
        "gradient mode": ["on" if each.grad_enabled else "off" for each in calls],
    }
    for name, values in settings.items():
        if len(set(values)) > 1:
            raise ValueError(f"every rank of expert_group must have the same {name}, got {values}")
    return table[:, :size], _Call(*table[:, size:].sum(axis=0).tolist())
