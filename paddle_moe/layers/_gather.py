"""Gathers the tensors and settings with which a whole `MoELayer` runs as one op.

The functions are small, because the time that Paddle 2.6's SOT takes doubles with each branch.
"""

# ruff: noqa: SIM401  `get` would evaluate its default, which is the slow look-up.

from __future__ import annotations

from typing import Any

from paddle import Tensor
from paddle.nn import Layer

from .._paddle.layer import buffers_of, is_unmodified, parameters_of, sublayers_of
from ..ops import QuantizedWeight
from ..ops._dispatch import LayerSettings
from ..ops._registered import Inputs
from ._attributes import WithGemmOptions
from ._experts import Experts, SharedExpert
from ._router import Router
from ._sliced import SlicedExperts

_NOTHING: dict[str, Any] = {}


def _agree(a: WithGemmOptions, b: WithGemmOptions) -> bool:
    """The one op has these options only for all its parts at once."""
    return a.batch_invariant == b.batch_invariant and a.fuse_main_grad == b.fuse_main_grad


def gather(
    layer: Layer, x: Tensor, mask: Tensor | None, expert_ids: Tensor | None, eager: bool
) -> tuple[Router, Experts, Inputs, LayerSettings] | None:
    """Two sublayers, and the inputs and settings of the one op. None if no op can stand for them.

    Paddle takes a microsecond to find a sublayer or a tensor as an attribute, so an eager call
    looks in the registries first. A tracer must see the attributes.
    """
    found = sublayers_of(layer) if eager else _NOTHING
    router = found["router"] if "router" in found else layer.router
    experts = found["experts"] if "experts" in found else layer.experts
    shared = found["shared_expert"] if "shared_expert" in found else layer.shared_expert
    if not _fit_one_op(router, experts, shared, eager):
        return None
    if router._is_hashed and expert_ids is None:
        return None  # The router refuses this itself.
    inputs = _routed_inputs(x, mask, expert_ids, router, experts, eager)
    if shared is not None and not _add_shared(inputs, shared, eager):
        return None
    if type(experts) is SlicedExperts and not _keep_own_part(inputs, experts):
        return None
    snapshots = router._snapshot, experts._snapshot, None if shared is None else shared._snapshot
    return router, experts, inputs, snapshots


def _fit_one_op(router: Any, experts: Any, shared: Any, eager: bool) -> bool:
    if is_unmodified(experts, Experts):
        fit = shared is None or is_unmodified(shared, SharedExpert)
    else:
        fit = eager and is_unmodified(experts, SlicedExperts) and experts._sums_with(shared)
    if not (fit and is_unmodified(router, Router)):
        return False
    return _agree(router, experts) and (shared is None or _agree(shared, experts))


def _routed_inputs(
    x: Tensor,
    mask: Tensor | None,
    expert_ids: Tensor | None,
    router: Router,
    experts: Experts,
    eager: bool,
) -> Inputs:
    routing = parameters_of(router) if eager else _NOTHING
    buffers = buffers_of(router) if eager else _NOTHING
    found = parameters_of(experts) if eager else _NOTHING
    return {
        "x": x,
        "mask": mask,
        "given_ids": expert_ids,
        "router_weight": routing["weight"] if "weight" in routing else router.weight,
        "router_bias": routing["bias"] if "bias" in routing else router.bias,
        "selection_bias": (
            buffers["selection_bias"] if "selection_bias" in buffers else router.selection_bias
        ),
        "w_in": found["w_in"] if "w_in" in found else experts.w_in,
        "w_out": found["w_out"] if "w_out" in found else experts.w_out,
        "b_in": found["b_in"] if "b_in" in found else experts.b_in,
        "b_out": found["b_out"] if "b_out" in found else experts.b_out,
        "shared_w_in": None,
        "shared_w_out": None,
        "shared_gate": None,
    }


def _add_shared(inputs: Inputs, shared: SharedExpert, eager: bool) -> bool:
    """False for a quantised shared expert beside unquantised routed ones, which no op takes."""
    found = parameters_of(shared) if eager else _NOTHING
    inputs["shared_w_in"] = w_in = found["w_in"] if "w_in" in found else shared.w_in
    inputs["shared_w_out"] = found["w_out"] if "w_out" in found else shared.w_out
    inputs["shared_gate"] = found["gate"] if "gate" in found else shared.gate
    return not isinstance(w_in, QuantizedWeight) or isinstance(inputs["w_in"], QuantizedWeight)


def _keep_own_part(inputs: Inputs, experts: SlicedExperts) -> bool:
    """False with a gradient, since the ranks must sum the weights' before it reaches the router."""
    if experts._records_gradient(inputs.values()):
        return False
    if experts._share.rank:
        inputs["b_out"] = None  # Only the first rank adds it.
    return True
