"""Which kinds of experts a layer gets, by its group of ranks."""

from __future__ import annotations

import functools
from typing import Any

from ._experts import Experts, SharedExpert
from ._sharded import ShardedExperts
from ._sliced import SlicedExperts, SlicedSharedExpert


def check_one_group(expert_group: Any, tensor_group: Any) -> None:
    if expert_group is not None and tensor_group is not None:
        raise ValueError("a layer takes an expert_group or a tensor_group, but not both")


def expert_builders(
    expert_group: Any, max_tokens: int | None, tensor_group: Any
) -> tuple[Any, Any]:
    """What makes the routed experts, and what makes the shared expert."""
    check_one_group(expert_group, tensor_group)
    if expert_group is not None:
        options = {"expert_group": expert_group, "max_tokens_per_rank": max_tokens}
        return functools.partial(ShardedExperts, **options), SharedExpert
    if max_tokens is not None:
        raise ValueError("max_tokens_per_rank needs an expert_group")
    if tensor_group is None:
        return Experts, SharedExpert
    return (
        functools.partial(SlicedExperts, tensor_group=tensor_group),
        functools.partial(SlicedSharedExpert, tensor_group=tensor_group),
    )
