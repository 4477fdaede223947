"""Sends each token once to each rank that holds one of its experts, and sums what comes back."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .. import ops
from .._dtypes import FLOATS, to_tensor
from ..ops._options import dtype_code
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


def run_across_ranks(
    partition: Partition,
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    experts: LocalExperts,
    experts_want_grad: bool,
) -> Tensor:
    """The tensors are those of `ops.fused_experts`, with ids that count all ranks' experts."""
    group, shape = partition.group, x.shape
    tokens, hidden, top_k = math.prod(shape[:-1]), shape[-1], expert_ids.shape[-1]
    wanted = not x.stop_gradient, not weights.stop_gradient, experts_want_grad
    sizes = tokens, hidden, top_k, partition.num_experts, dtype_code("x", x.dtype)
    call = _Call(*sizes, paddle.is_grad_enabled(), *wanted)

    pairs = [max(tokens, 1), top_k]
    expert_ids = expert_ids.reshape(pairs) if tokens else paddle.full(pairs, -1, "int32")
    has_expert = (expert_ids >= 0) & (expert_ids < partition.num_experts)
    destinations = _each_once(_or_none(has_expert, partition.owners(expert_ids)))
    counts, total = _agree(partition, destinations, call)

    def to_send(tensor: Tensor, wanting_grad: int = 0) -> tuple[Tensor, Tensor]:
        rows, row_id_map = ops.permute(
            tensor, destinations, max(int(counts[partition.rank].sum()), 1)
        )
        return _joining(rows, wanting_grad), row_id_map

    x_rows, row_id_map = to_send(reshaped(x, [pairs[0], hidden]), total.x_wants_grad)
    weight_rows, _ = to_send(_float32(reshaped(weights, pairs)), total.weights_want_grad)
    # `permute` moves only floats. Counted from 1, the ids of a blank row mean no expert.
    id_rows, _ = to_send(_float32(_or_none(has_expert, expert_ids) + 1))
    x_rows, weight_rows, id_rows = exchanged(group, counts, x_rows, weight_rows, id_rows)

    local_ids = id_rows.detach().astype("int32") - (partition.held.start + 1)
    if top_k > partition.num_experts // group.nranks:  # so on every rank, or on none
        local_ids, weight_rows = _by_expert(local_ids, weight_rows, len(partition.held))
    y_rows = experts(x_rows, local_ids, weight_rows, total.tokens * top_k)
    (y_rows,) = exchanged(group, counts.T, _joining(y_rows, total.experts_want_grad))
    return reshaped(ops.unpermute(y_rows, row_id_map, top_k=top_k), shape)


def _or_none(keep: Tensor, values: Tensor) -> Tensor:
    return paddle.where(keep, values, paddle.full_like(values, -1))


def _each_once(ranks: Tensor) -> Tensor:
    """ranks [T, K] with −1 for each repeat within a token."""
    ranks = paddle.sort(ranks, axis=1)
    is_first = paddle.arange(ranks.shape[1]) == 0
    return _or_none(is_first | (ranks != paddle.roll(ranks, 1, axis=1)), ranks)


def _by_expert(expert_ids: Tensor, weights: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """From [R, K] to a choice for each local expert, since the ops refuse a K above E."""
    each = paddle.arange(experts, dtype="int32").expand([expert_ids.shape[0], experts])
    chosen = expert_ids.unsqueeze(1) == each.unsqueeze(2)
    spread = weights.unsqueeze(1).expand(chosen.shape)
    summed = paddle.where(chosen, spread, paddle.zeros_like(spread)).sum(axis=2)
    return _or_none(chosen.any(axis=2), each), summed


def _float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == paddle.float32 else tensor.astype("float32")


def _joining(rows: Tensor, ranks_wanting_grad: int) -> Tensor:
    """A rank that wants no gradient must still take part in the others' exchange of theirs."""
    if ranks_wanting_grad and paddle.is_grad_enabled():
        rows.stop_gradient = False
    return rows


def _agree(partition: Partition, destinations: Tensor, call: _Call) -> tuple[np.ndarray, _Call]:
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
