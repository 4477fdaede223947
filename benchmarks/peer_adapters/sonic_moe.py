"""SonicMoE's layer and training step. Written for 0.1.2."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Sequence
from functools import partial

import paddle
import sonicmoe
import torch
from sonicmoe.enums import ActivationType

from paddle_moe._bench.cases import Calls
from paddle_moe._bench.peers import Skipped

from .operands import as_torch, need_dtype

# Its best (rows, columns, ping-pong) on Hopper. Its full search takes many minutes a shape.
_TILES = {(128, 256, False), (128, 192, True), (128, 128, True)}


@functools.cache
def _narrow_search() -> None:
    os.environ.setdefault("QUACK_COMPILE_WORKERS", "1")
    gemms = importlib.import_module("quack.gemm_interface")
    for tuner in (gemms.gemm_tuned, gemms.gemm_gated_tuned, gemms.gemm_dgated_tuned):
        options = [(each, each.kwargs["config"]) for each in tuner.configs]
        tuner.configs = [
            each
            for each, tile in options
            if (tile.tile_m, tile.tile_n, tile.pingpong) in _TILES
            and tile.device_capacity == 9
            and tile.cluster_m == 2
            and not tile.swap_ab
        ]
    sums = importlib.import_module("sonicmoe.functional.reduction_over_k_gather")
    tuner = sums.token_gather_sum_kernel
    tuner.configs = [
        each
        for each in tuner.configs
        if each.num_warps == 4
        and 512 <= each.kwargs["BLOCK_H"] <= 2048
        and each.kwargs["BLOCK_K"] in (1, 2, 8)
    ]


def _forward(
    x: torch.Tensor,
    router: torch.Tensor,
    w_in: torch.Tensor,
    w_out: torch.Tensor,
    *,
    top_k: int,
    inference: bool,
) -> torch.Tensor:
    _narrow_search()
    first, second = w_in.permute(1, 2, 0), w_out.permute(1, 2, 0)
    stream = torch.cuda.current_stream().cuda_stream
    return sonicmoe.moe_TC_softmax_topk_layer(
        x, router, first, None, second, None, top_k, stream, ActivationType.SWIGLU, inference
    )[0]


def _parameters(
    router: paddle.Tensor, w_in: paddle.Tensor, w_out: paddle.Tensor, has_shared_expert: bool
) -> list[torch.Tensor]:
    """The same random bytes read as [E, out, in], so the result is not ours."""
    need_dtype(w_in, "bfloat16")
    if has_shared_expert or router.dtype != w_in.dtype:
        raise Skipped("it has neither a shared expert nor a float32 router")
    stacks = [as_torch(w).view(w.shape[0], w.shape[2], w.shape[1]) for w in (w_in, w_out)]
    return [as_torch(router), *stacks]


def layer(
    batches: Sequence[paddle.Tensor],
    router: paddle.Tensor,
    w_in: paddle.Tensor,
    w_out: paddle.Tensor,
    top_k: int,
    has_shared_expert: bool,
) -> Calls:
    parameters = _parameters(router, w_in, w_out, has_shared_expert)
    forward = partial(_forward, top_k=top_k, inference=True)
    return [partial(forward, as_torch(x), *parameters) for x in batches]


def step(
    batches: Sequence[paddle.Tensor],
    dy: paddle.Tensor,
    router: paddle.Tensor,
    w_in: paddle.Tensor,
    w_out: paddle.Tensor,
    top_k: int,
    has_shared_expert: bool,
) -> Calls:
    """Forward, then the gradients of x, the router and both weights."""
    parameters, d_y = _parameters(router, w_in, w_out, has_shared_expert), as_torch(dy)

    def run(x: torch.Tensor) -> torch.Tensor:
        # Fresh leaves: autograd would tie old ones to the stream that they were first used on.
        leaves = [each.detach().requires_grad_() for each in (x, *parameters)]
        with torch.enable_grad():
            y = _forward(*leaves, top_k=top_k, inference=False)
            return torch.autograd.grad(y, leaves, d_y)

    return [partial(run, as_torch(x)) for x in batches]
