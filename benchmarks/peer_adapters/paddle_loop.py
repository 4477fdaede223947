"""What a Paddle user would write without us."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import paddle

from paddle_moe._bench.cases import Calls
from paddle_moe._bench.peers import Skipped


def experts(
    x: paddle.Tensor,
    routings: Sequence[tuple[paddle.Tensor, paddle.Tensor]],
    w_in: paddle.Tensor,
    w_out: paddle.Tensor,
) -> Calls:
    """A Python loop over the experts in use, each with weights of its own."""
    if x.dtype != paddle.float32:
        raise Skipped("it takes only float32")
    firsts, seconds = ([each.clone() for each in stack.unbind()] for stack in (w_in, w_out))

    def forward(weights: paddle.Tensor, expert_ids: paddle.Tensor) -> paddle.Tensor:
        y = paddle.zeros_like(x)
        for expert in expert_ids.unique().tolist():
            pairs = paddle.nonzero(expert_ids == expert)
            tokens = pairs[:, 0].contiguous()  # Paddle 2.6's index_select ignores strides
            gate, up = (x.index_select(tokens) @ firsts[expert]).chunk(2, axis=1)
            rows = (paddle.nn.functional.silu(gate) * up) @ seconds[expert]
            y.scatter_(tokens, y.index_select(tokens) + rows * weights.gather_nd(pairs)[:, None])
        return y

    return [partial(forward, *routing) for routing in routings]
