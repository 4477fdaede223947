"""Collectives, on whatever the group's back end offers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, distributed
from paddle.distributed.communication.group import Group

from .._paddle.training import without_amp


def all_gather(group: Group, values: Tensor) -> np.ndarray:
    """Every rank's `values`, stacked on the host."""
    if group.nranks == 1:
        return values.numpy()[None]
    if group.backend == "GLOO":
        parts: list[Tensor] = []
        distributed.all_gather(parts, values, group=group)
        return np.stack([part.numpy() for part in parts])
    joined = paddle.empty([group.nranks * values.shape[0]], values.dtype)
    distributed.stream.all_gather(joined, values, group=group, use_calc_stream=True)
    return joined.numpy().reshape(group.nranks, -1)


def all_to_all(
    group: Group, rows: Tensor, counts: np.ndarray, overlaps: bool
) -> tuple[Tensor, Any]:
    """See `Exchange`. Returns the rows that come, and a task to wait for if they are not there."""
    if group.backend == "GLOO":
        with without_amp():
            pieces = (_by_broadcasts if group.nranks % 2 else _in_pairs)(group, rows, counts)
            return paddle.concat(pieces), None
    sent, received = counts[group.rank].tolist(), counts[:, group.rank].tolist()
    result = _empty_rows(rows, sum(received))
    # `distributed.alltoall_single` takes its arguments in one order in Paddle 2.6, another in 3.
    task = distributed.stream.alltoall_single(
        result,
        rows,
        out_split_sizes=received,
        in_split_sizes=sent,
        group=group,
        sync_op=not overlaps,
        use_calc_stream=not overlaps,
    )
    return result, task if overlaps else None


def _in_pairs(group: Group, rows: Tensor, counts: np.ndarray) -> list[Tensor]:
    """Paddle's Gloo matches a send and a recv by how many calls each side has made before. So in
    each round every rank must make the same number."""
    me = group.rank
    pieces = [_empty_rows(rows, count) for count in counts[:, me]]
    pieces[me] = _rows_for(me, rows, counts[me])
    for partner in partners(me, group.nranks):
        steps = [
            (distributed.send, _rows_for(partner, rows, counts[me])),
            (distributed.recv, pieces[partner]),
        ]
        for step, tensor in steps if me < partner else reversed(steps):
            step(tensor, group.ranks[partner], group=group)
    return pieces


def partners(rank: int, size: int) -> Iterator[int]:
    """A round-robin tournament of an even number of ranks."""
    last = size - 1
    for turn in range(last):
        if rank == last:
            yield turn
        else:
            yield last if rank == turn else (2 * turn - rank) % last


def _by_broadcasts(group: Group, rows: Tensor, counts: np.ndarray) -> list[Tensor]:
    """An odd number of ranks cannot all pair up. Each hears everything, and keeps its part."""
    pieces = []
    for source, sent in enumerate(counts):
        everything = rows if source == group.rank else _empty_rows(rows, sent.sum())
        distributed.broadcast(everything, group.ranks[source], group=group)
        pieces.append(_rows_for(group.rank, everything, sent))
    return pieces


def _rows_for(destination: int, rows: Tensor, sent: np.ndarray) -> Tensor:
    start, count = int(sent[:destination].sum()), int(sent[destination])
    return rows[start : start + count]


def _empty_rows(like: Tensor, count: int) -> Tensor:
    return paddle.empty([int(count), like.shape[1]], like.dtype)
