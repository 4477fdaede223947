"""Which rank holds which experts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from paddle.distributed import get_rank
from paddle.distributed.communication.group import Group


def check_group(argument: str, group: Any) -> Group:
    if not isinstance(group, Group):
        raise TypeError(
            f"{argument} must be a group from paddle.distributed.init_parallel_env or new_group, "
            f"got {type(group).__name__}"
        )
    if get_rank() not in group.ranks:
        raise ValueError(f"{argument} must include this process, but its ranks are {group.ranks}")
    return group


def rank_in(group: Group) -> int:
    return max(group.rank, 0)  # in a group of one, Paddle says −1


@dataclass(frozen=True)
class Partition:
    """Each rank holds a run of experts. The runs' lengths differ by at most one."""

    group: Group
    num_experts: int

    def __post_init__(self) -> None:
        if self.num_experts < check_group("expert_group", self.group).nranks:
            raise ValueError(
                f"expert_group must have at most one rank for each of the {self.num_experts} "
                f"experts, got {self.group.nranks} ranks"
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> Partition:
        """A group cannot be copied, and a layer's copy stays in it."""
        return self

    @property
    def rank(self) -> int:
        return rank_in(self.group)

    @property
    def held(self) -> range:
        """This rank's experts."""
        return range(self._first(self.rank), self._first(self.rank + 1))

    def _first(self, rank: int) -> int:
        return -(-rank * self.num_experts // self.group.nranks)
