"""FlashInfer's CuTe-DSL MoE for Hopper. Written for 0.7.8."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import paddle
from flashinfer.fused_moe.cute_dsl.sm90_contiguous_gather_grouped_gemm_act_fusion import (
    interleave_up_gate_sm90,
)
from flashinfer.fused_moe.cute_dsl.sm90_fused_moe import cute_dsl_fused_moe_bf16
from flashinfer.fused_moe.cute_dsl.sm90_tuner import (
    DEFAULT_SM90_MOE_TACTIC,
    CuteDslFusedMoESm90Runner,
)

from paddle_moe._bench import timing
from paddle_moe._bench.cases import Calls

from .operands import (
    Routings,
    as_torch,
    need_dtype,
    need_hopper,
    need_multiples,
    output_major,
    torch_routings,
)

# Above this many tokens, two routings are enough to keep the weights out of L2 during the search.
_FEW_TOKENS = 16


class Tactic(NamedTuple):
    rows: int  # of a tile
    first_gemm: Any
    second_gemm: Any


def experts(
    x: paddle.Tensor, routings: Routings, w_in: paddle.Tensor, w_out: paddle.Tensor
) -> dict[str, Calls]:
    """For each size of row tile, the best first GEMM and then the best second one.

    FlashInfer's tuner tries every pair of them, and does so on routings of its own.
    """
    need_hopper()
    need_dtype(x, "bfloat16", "float16")
    count, inner, hidden = w_out.shape
    need_multiples(hidden, inner, of=(8, 32))
    tokens, routes = as_torch(x), torch_routings(routings)
    matrices = interleave_up_gate_sm90(as_torch(w_in).mT), output_major(w_out)
    top_k = routes[0][1].shape[1]

    def calls(tactic: Tactic) -> Calls:
        forward = partial(cute_dsl_fused_moe_bf16, tokens, tactic=tuple(tactic))
        return [partial(forward, ids, weights, *matrices, count, top_k) for weights, ids in routes]

    def quickest(rivals: list[Tactic]) -> Tactic:
        used = len(routes) if len(tokens) <= _FEW_TOKENS else 2
        return timing.quickest_on_gpu({tactic: calls(tactic)[:used] for tactic in rivals})

    runner = CuteDslFusedMoESm90Runner(None, count, top_k, count)
    listed = runner.get_valid_tactics([tokens, *reversed(routes[0]), *matrices], None)
    tactics = [Tactic(*each) for each in listed if each != -1]
    tactics.append(Tactic(*DEFAULT_SM90_MOE_TACTIC))  # That is what −1 stands for.
    finalists = []
    for rows in sorted({tactic.rows for tactic in tactics}):
        group = [tactic for tactic in tactics if tactic.rows == rows]
        best = quickest([each for each in group if each.second_gemm == group[0].second_gemm])
        finalists.append(quickest([each for each in group if each.first_gemm == best.first_gemm]))
    return {str(tuple(tactic)): calls(tactic) for tactic in finalists}
