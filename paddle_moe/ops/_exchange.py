"""The ops around an all-to-all of tokens. See custom_ops/moe/exchange.h."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import paddle
from paddle import Tensor

from .._paddle.tensors import wants_gradient
from .._paddle.tracing import always_eager
from ._dispatch import call_op

Rows: TypeAlias = "Tensor | tuple[Tensor, Tensor]"  # floats, or FP8 values and scales


class ExchangePlan(NamedTuple):
    positions: Tensor  # [..., slots], each slot's row in the message, or −1
    row_slots: Tensor  # the inverse
    summary: Tensor  # T, K, E, H, dtype and flags; then the tokens, and the pairs, for each rank


def plan_exchange(expert_ids: Tensor, **settings: Any) -> ExchangePlan:
    return ExchangePlan(*call_op("plan_exchange", {"expert_ids": expert_ids}, settings))


def pack_tokens(
    x: Rows, expert_ids: Tensor, weights: Tensor, plan: ExchangePlan, num_experts: int, rows: int
) -> Tensor:
    values, scales = x if isinstance(x, tuple) else (x, None)
    inputs = {"x": values, "x_scales": scales, "expert_ids": expert_ids, "weights": weights}
    settings = {"num_experts": num_experts, "rows": rows}
    return call_op("pack_tokens", inputs | plan._asdict(), settings)[0]


def unpack_tokens(message: Tensor, is_fp8: bool, **settings: Any) -> tuple[Rows, Tensor, Tensor]:
    """x, expert ids that count from `first_expert`, and float32 weights."""
    settings["fp8_format"] = "e4m3" if is_fp8 else None
    x, scales, expert_ids, weights = call_op("unpack_tokens", {"message": message}, settings)
    scales.stop_gradient = expert_ids.stop_gradient = True
    return (x, scales) if is_fp8 else x, expert_ids, weights


def sum_results(results: Tensor, plan: ExchangePlan, add_to: Tensor | None) -> Tensor:
    inputs = {"results": results, "positions": plan.positions, "add_to": add_to}
    return call_op("sum_results", inputs, {})[0]


@always_eager
def forked(uses: list[Any]) -> list[Any]:
    """Gives each use of a tensor its own view, so that our kernel sums their gradients."""
    views = list(uses)
    if not paddle.in_dynamic_mode():
        return views
    for place, use in enumerate(uses):
        later = [other for other in range(place + 1, len(uses)) if uses[other] is use]
        if later and wants_gradient(use):
            views[place], views[later[0]] = call_op("fork_tensor", {"x": views[place]}, {})
    return views
