"""Sends each token once to each rank that holds one of its experts, and sums what comes back."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .._dtypes import FLOATS, float_name
from .._paddle.device import is_capturing
from .._paddle.tracing import always_eager
from ..ops import quantize_rows
from ..ops._exchange import Rows, pack_tokens, plan_exchange, sum_results, unpack_tokens
from ._exchange import Exchange
from ._partition import Partition
from ._transport import all_gather


class Load(NamedTuple):
    """What a rank's experts must know besides their rows."""

    dtype: str  # of x before it travelled
    local_pairs: int  # No more than these have an expert here.
    group_pairs: int  # T · K of all ranks together


class LocalExperts(NamedTuple):
    run: Callable[[Rows, Tensor, Tensor, Load], Tensor]  # takes x, local expert ids and weights
    want_grad: bool
    input_scales: str | None  # the kind of scales with which they take x as FP8, if they do


class _Flag(enum.IntFlag):
    GRAD_ENABLED = enum.auto()
    MESSAGE_GRAD = enum.auto()  # for x or the weights
    EXPERTS_GRAD = enum.auto()
    # The forms of x that the experts cannot take.
    NO_FLOAT32_SCALES = enum.auto()
    NO_UE8M0_SCALES = enum.auto()


_REFUSALS = {"float32": _Flag.NO_FLOAT32_SCALES, "ue8m0": _Flag.NO_UE8M0_SCALES}


class _Traffic(NamedTuple):
    """What the ranks know of each other's calls."""

    rows: np.ndarray  # [R, R]: rank i sends rows[i, j] to rank j
    local_pairs: int
    group_pairs: int
    flags: int  # those that any rank has set

    def input_scales(self) -> str | None:
        """x travels as FP8 if every rank takes it so. A backward pass would need it unrounded."""
        if self.flags & (_Flag.MESSAGE_GRAD | _Flag.EXPERTS_GRAD):
            return None
        return next((kind for kind, flag in _REFUSALS.items() if not self.flags & flag), None)


@always_eager
def run_across_ranks(
    partition: Partition,
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    experts: LocalExperts,
    max_tokens: int | None,
    meanwhile: Callable[[], Tensor] | None,
) -> Tensor:
    """The tensors are those of `ops.fused_experts`, with ids that count all ranks' experts.

    `meanwhile` runs while the tokens travel, and its result is added.
    """
    group, top_k, flags = partition.group, expert_ids.shape[-1], _flags(x, weights, experts)
    dtype = float_name(x.dtype, "x")
    like_x = {"hidden_size": x.shape[-1], "dtype": dtype}
    _check_tokens(math.prod(x.shape[:-1]), max_tokens)
    sizes = {"num_experts": partition.num_experts, "ranks": group.nranks}
    plan = plan_exchange(expert_ids, **sizes, **like_x, max_tokens_per_rank=max_tokens, flags=flags)
    if max_tokens is None:
        traffic = _gathered_traffic(partition, plan.summary)
    else:
        pairs = group.nranks * max_tokens * top_k
        traffic = _Traffic(np.full((group.nranks,) * 2, max_tokens), pairs, pairs, flags)

    scales = traffic.input_scales()
    sent = quantize_rows(x, ue8m0=scales == "ue8m0") if scales else x
    rows = int(traffic.rows[partition.rank].sum())
    message = pack_tokens(sent, expert_ids, weights, plan, partition.num_experts, rows)
    outward = Exchange(group, traffic.rows, overlaps=meanwhile is not None)
    message = outward.start(_wanting_grad(message, traffic.flags & _Flag.MESSAGE_GRAD))
    try:
        addend = meanwhile() if meanwhile else None
    finally:
        outward.finish()

    x_rows, local_ids, row_weights = unpack_tokens(
        message, bool(scales), **like_x, top_k=top_k, first_expert=partition.held.start
    )
    del message  # The experts need the memory.
    load = Load(dtype, traffic.local_pairs, traffic.group_pairs)
    results = experts.run(x_rows, local_ids, row_weights, load)
    results = _wanting_grad(results, traffic.flags & _Flag.EXPERTS_GRAD)
    return sum_results(Exchange(group, traffic.rows.T).start(results), plan, addend)


def _flags(x: Tensor, weights: Tensor, experts: LocalExperts) -> int:
    flags = sum(flag for kind, flag in _REFUSALS.items() if kind != experts.input_scales)
    if not paddle.is_grad_enabled():
        return flags
    wanted = {
        _Flag.GRAD_ENABLED: True,
        _Flag.MESSAGE_GRAD: not (x.stop_gradient and weights.stop_gradient),
        _Flag.EXPERTS_GRAD: experts.want_grad,
    }
    return flags + sum(flag for flag, is_set in wanted.items() if is_set)


def _check_tokens(tokens: int, max_tokens: int | None) -> None:
    if max_tokens is not None and tokens > max_tokens:
        raise ValueError(f"x has {tokens} tokens, but max_tokens_per_rank is {max_tokens}")
    if max_tokens is None and is_capturing():
        raise RuntimeError(
            "a layer with an expert_group needs max_tokens_per_rank in a CUDA graph, because "
            "otherwise the host waits to learn the sizes of its messages"
        )


def _wanting_grad(rows: Tensor, any_rank_wants_grad: int) -> Tensor:
    """A rank that wants no gradient must still take part in the others' exchange of theirs."""
    if any_rank_wants_grad:
        rows.stop_gradient = False
    return rows


def _gathered_traffic(partition: Partition, summary: Tensor) -> _Traffic:
    """This waits for the GPU."""
    ranks, table = partition.group.nranks, all_gather(partition.group, summary).astype(np.int64)
    calls, tokens_sent, pairs_sent = np.split(table, [-2 * ranks, -ranks], axis=1)
    tokens, top_k, experts, hidden, dtypes, flags = calls.T.tolist()
    settings = {
        "H": hidden,
        "K": top_k,
        "E": experts,
        "dtype": [list(FLOATS)[each] for each in dtypes],
        "gradient mode": ["on" if each & _Flag.GRAD_ENABLED else "off" for each in flags],
    }
    for name, values in settings.items():
        if len(set(values)) > 1:
            raise ValueError(f"every rank of expert_group must have the same {name}, got {values}")
    local_pairs, group_pairs = int(pairs_sent[:, partition.rank].sum()), sum(tokens) * top_k[0]
    # Each part of a message begins with a row of no token.
    return _Traffic(tokens_sent + 1, local_pairs, group_pairs, int(np.bitwise_or.reduce(flags)))
