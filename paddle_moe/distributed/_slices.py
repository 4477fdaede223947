"""Which slice of the experts' width a rank holds."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from paddle.distributed.communication.group import Group

from .._formats import format_named
from ._partition import check_group, rank_in


class Cut(NamedTuple):
    """How a whole tensor is divided: along `axis` it has `runs`, and a rank gets a share of each.

    A gated w_in has two runs, the gate half and the up half.
    """

    axis: int
    runs: tuple[int, ...]


def spans(cut: Cut, rank: int, ranks: int) -> list[range]:
    """A rank's indices in each run."""
    starts = accumulate(cut.runs, initial=0)
    return [
        range(start + rank * run // ranks, start + (rank + 1) * run // ranks)
        for start, run in zip(starts, cut.runs, strict=False)
    ]


@dataclass(frozen=True)
class Slice:
    """The ranks of a group hold equal shares, in their order."""

    group: Group

    def __post_init__(self) -> None:
        check_group("tensor_group", self.group)

    def __deepcopy__(self, memo: dict[int, Any]) -> Slice:
        """A layer's copy stays in the same group."""
        return self

    @property
    def rank(self) -> int:
        return rank_in(self.group)

    @property
    def count(self) -> int:
        return self.group.nranks

    def width(self, name: str, whole: int, format: str | None = None) -> int:
        """This rank's share of the width `whole`, which is the argument `name`."""
        width, left_over = divmod(whole, self.count)
        if left_over:
            raise ValueError(
                f"{name} must be a multiple of tensor_group's {self.count} ranks, got {whole}"
            )
        if format and self.count > 1 and width % (block := format_named(format).block):
            raise ValueError(
                f"{name} {whole} gives each of tensor_group's {self.count} ranks {width}, which "
                f"cuts through {format}'s blocks of {block}: use fewer ranks or another format"
            )
        return width

    def of(self, whole: np.ndarray, cut: Cut) -> np.ndarray:
        """A copy of this rank's slice. No other element is read."""
        before = (slice(None),) * (cut.axis % whole.ndim)
        ours = spans(cut, self.rank, self.count)
        shares = [whole[(*before, slice(each.start, each.stop))] for each in ours]
        return np.ascontiguousarray(np.concatenate(shares, cut.axis))
