"""Runs an `MoELayer` by calling its sublayers one by one."""

from __future__ import annotations

import functools
from typing import Any

from paddle import Tensor
from paddle.nn import Layer

from .._paddle.layer import is_unmodified
from ..ops._exchange import forked
from ._amp import cast_once
from ._experts import Experts, SharedExpert
from ._router import Router
from ._sharded import ShardedExperts
from ._sliced import SlicedExperts, SlicedSharedExpert


def call_sublayers(
    layer: Layer, x: Tensor, mask: Tensor | None, return_routing: bool, expert_ids: Tensor | None
) -> Any:
    """The arguments and results are those of `MoELayer.forward`."""
    router, experts, shared = layer.router, layer.experts, layer.shared_expert
    for_router, for_experts, for_shared = _inputs(x, router, experts, shared)
    weights, expert_ids, logits = _route(router, for_router, mask, return_routing, expert_ids)
    y = _run_experts(experts, (for_experts, expert_ids, weights), shared, for_shared)
    return (y, logits, expert_ids) if return_routing else y


def _inputs(x: Tensor, router: Any, experts: Any, shared: Any) -> list[Any]:
    """x for each of the three."""
    kind = _kind(experts)
    inputs = cast_once(x, (router, experts, shared), (Router, kind, _shared_kind(shared)))
    if kind is Experts:
        return inputs
    # Each fork must be used, and sliced experts may pass their own x on to the shared expert.
    return forked([*inputs[:2], None] if shared is None or _sums_once(experts, shared) else inputs)


def _route(
    router: Any, x: Tensor, mask: Tensor | None, with_logits: bool, expert_ids: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    # A replaced router need only take the options that are in use.
    options = {} if mask is None else {"mask": mask}
    if expert_ids is not None:
        options["expert_ids"] = expert_ids
    logits = None
    if with_logits:
        weights, chosen, logits = router(x, return_logits=True, **options)
    else:
        weights, chosen = router(x, **options)
    return weights, chosen, logits


def _run_experts(experts: Any, routed: tuple[Tensor, ...], shared: Any, x: Tensor) -> Tensor:
    """`routed` holds the arguments of the routed experts, and x is the shared expert's."""
    if _sums_once(experts, shared):
        return experts._run_with(shared, *routed)
    if shared is None:
        return experts(*routed)
    if is_unmodified(experts, ShardedExperts) and is_unmodified(shared, SharedExpert):
        return experts._run_beside(functools.partial(shared, x), *routed)
    y = experts(*routed)
    return shared(x, add_to=y) if is_unmodified(shared, _shared_kind(shared)) else y + shared(x)


def _kind(experts: Any) -> type[Experts]:
    if is_unmodified(experts, ShardedExperts):
        return ShardedExperts
    return SlicedExperts if is_unmodified(experts, SlicedExperts) else Experts


def _shared_kind(shared: Any) -> type[SharedExpert]:
    return SlicedSharedExpert if type(shared) is SlicedSharedExpert else SharedExpert


def _sums_once(experts: Any, shared: Any) -> bool:
    return is_unmodified(experts, SlicedExperts) and experts._sums_with(shared)
