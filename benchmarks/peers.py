"""What users would run instead of us, on the same memory as ours.

`paddle-moe bench` loads this file from a checkout, or from `--adapters FILE`, and calls
`find_peers`.
"""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import paddle

from paddle_moe._bench.cases import Calls
from paddle_moe._bench.row_ops import OPS as ROW_OPS

TorchTensor = Any
# SonicMoE's best (rows, columns, ping-pong) on Hopper. Its full search takes many minutes a shape.
_SONIC_TILES = {(128, 256, False), (128, 192, True), (128, 128, True)}


def find_peers(op: str, **operands: Any) -> dict[str, Callable[[], Calls]]:
    """The peers that can run an unquantised case here. Each is a function that makes its calls."""
    adapters: dict[str, Callable[..., Calls]] = {}
    if op == "experts":
        if operands["x"].dtype == paddle.float32 and not _on_gpu():
            adapters["loop"] = paddle_loop
        if operands["x"].dtype == paddle.bfloat16 and installed("torch"):
            adapters["torch"] = grouped_mm_pipeline
    elif op in ("layer", "train"):
        # SonicMoE has neither a float32 router nor a shared expert.
        has_shared_expert = operands.pop("has_shared_expert")
        in_bfloat16 = operands["router"].dtype == operands["w_in"].dtype == paddle.bfloat16
        if in_bfloat16 and not has_shared_expert and installed("sonicmoe"):
            adapters["sonicmoe"] = sonic_layer if op == "layer" else sonic_step
    elif installed("torch"):
        if op == "router":
            adapters["cublas"] = linear
        elif op == "expert-choice":
            adapters["torch"] = expert_choice_pipeline
        elif op in ROW_OPS:
            adapters["copy"] = plain_copy
    return {name: partial(adapter, **operands) for name, adapter in adapters.items()}


def _on_gpu() -> bool:
    return bool(paddle.get_device().startswith("gpu"))


@functools.cache
def installed(package: str) -> bool:
    if not _on_gpu():
        return False
    if not all(importlib.util.find_spec(name) for name in ("torch", package)):
        return False
    import torch

    return bool(torch.cuda.is_available())


def as_torch(tensor: paddle.Tensor) -> TorchTensor:
    import torch

    paddle.device.synchronize()
    return torch.utils.dlpack.from_dlpack(paddle.utils.dlpack.to_dlpack(tensor))


def _output_major(stack: paddle.Tensor) -> TorchTensor:
    """The same random bytes read as [E, out, in], which is how torch models hold them."""
    experts, inputs, outputs = stack.shape
    return as_torch(stack).view(experts, outputs, inputs)


def paddle_loop(
    x: paddle.Tensor,
    routings: Sequence[tuple[paddle.Tensor, paddle.Tensor]],
    w_in: paddle.Tensor,
    w_out: paddle.Tensor,
) -> Calls:
    """A Python loop over the experts in use, each with weights of its own."""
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


def grouped_mm_pipeline(
    x: paddle.Tensor,
    routings: Sequence[tuple[paddle.Tensor, paddle.Tensor]],
    w_in: paddle.Tensor,
    w_out: paddle.Tensor,
) -> Calls:
    """Sort, gather, two `torch._grouped_mm`, then a gather and a sum."""
    import torch

    tokens, first, second = as_torch(x), _output_major(w_in).mT, _output_major(w_out).mT
    every_expert = torch.arange(len(first), dtype=torch.int32, device="cuda")

    def forward(weights: TorchTensor, expert_ids: TorchTensor) -> TorchTensor:
        row_experts, row_pairs = expert_ids.view(-1).sort()
        ends = torch.searchsorted(row_experts, every_expert, right=True, out_int32=True)
        z = torch._grouped_mm(tokens[row_pairs // expert_ids.shape[1]], first, offs=ends)
        gate, up = z.tensor_split(2, dim=1)
        scale = weights.view(-1, 1)[row_pairs].to(z.dtype)
        rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up * scale, second, offs=ends)
        pair_rows = torch.empty_like(row_pairs)
        pair_rows[row_pairs] = torch.arange(len(rows), device="cuda")
        return rows[pair_rows.view_as(expert_ids)].sum(dim=1)

    return [partial(forward, *map(as_torch, routing)) for routing in routings]


def plain_copy(size: int, count: int) -> Calls:
    """`size` bytes from one buffer to another, which is the best that moving rows could do."""
    import torch

    sources = torch.randint(256, (count, size), dtype=torch.uint8, device="cuda")
    return [partial(torch.empty_like(sources[0]).copy_, source) for source in sources]


def linear(pairs: Sequence[tuple[paddle.Tensor, paddle.Tensor]]) -> Calls:
    """cuBLAS, which writes the weight's dtype, after a cast of x if that is narrower."""
    import torch

    def forward(x: TorchTensor, w: TorchTensor) -> TorchTensor:
        return torch.nn.functional.linear(x.to(w.dtype), w)

    return [partial(forward, as_torch(x), as_torch(w)) for x, w in pairs]


def expert_choice_pipeline(
    x: paddle.Tensor,
    gates: Sequence[paddle.Tensor],
    parameters: Sequence[paddle.Tensor],
    capacity: int,
) -> Calls:
    """topk, a gather, two `baddbmm`, and `index_add`."""
    import torch

    sequences, length, hidden = x.shape
    tokens = as_torch(x).view(-1, hidden)
    w_in, b_in, w_out, b_out = map(as_torch, parameters)
    first_tokens = length * torch.arange(sequences, device="cuda").view(-1, 1)

    def forward(gate: TorchTensor) -> TorchTensor:
        weights, places = gate.softmax(dim=2).permute(2, 0, 1).topk(capacity, sorted=False)
        rows = (places + first_tokens).reshape(len(w_in), -1)
        intermediate = torch.nn.functional.gelu(torch.baddbmm(b_in, tokens[rows], w_in))
        outputs = torch.baddbmm(b_out, intermediate, w_out) * weights.reshape(*rows.shape, 1)
        return tokens.index_add(0, rows.view(-1), outputs.view(-1, hidden))

    return [partial(forward, as_torch(gate)) for gate in gates]


@functools.cache
def _narrow_sonic_search() -> None:
    os.environ.setdefault("QUACK_COMPILE_WORKERS", "1")
    gemms = importlib.import_module("quack.gemm_interface")
    for tuner in (gemms.gemm_tuned, gemms.gemm_gated_tuned, gemms.gemm_dgated_tuned):
        options = [(each, each.kwargs["config"]) for each in tuner.configs]
        tuner.configs = [
            each
            for each, tile in options
            if (tile.tile_m, tile.tile_n, tile.pingpong) in _SONIC_TILES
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


def _sonic_forward(
    x: TorchTensor,
    router: TorchTensor,
    w_in: TorchTensor,
    w_out: TorchTensor,
    *,
    top_k: int,
    inference: bool,
) -> TorchTensor:
    import sonicmoe
    import torch
    from sonicmoe.enums import ActivationType

    _narrow_sonic_search()
    first, second = w_in.permute(1, 2, 0), w_out.permute(1, 2, 0)
    stream = torch.cuda.current_stream().cuda_stream
    return sonicmoe.moe_TC_softmax_topk_layer(
        x, router, first, None, second, None, top_k, stream, ActivationType.SWIGLU, inference
    )[0]


def sonic_layer(
    batches: Sequence[paddle.Tensor],
    router: paddle.Tensor,
    w_in: paddle.Tensor,
    w_out: paddle.Tensor,
    top_k: int,
) -> Calls:
    parameters = as_torch(router), _output_major(w_in), _output_major(w_out)
    forward = partial(_sonic_forward, top_k=top_k, inference=True)
    return [partial(forward, as_torch(x), *parameters) for x in batches]


def sonic_step(
    batches: Sequence[paddle.Tensor],
    dy: paddle.Tensor,
    router: paddle.Tensor,
    w_in: paddle.Tensor,
    w_out: paddle.Tensor,
    top_k: int,
) -> Calls:
    """Forward, then the gradients of x, the router and both weights."""
    import torch

    parameters, d_y = (as_torch(router), _output_major(w_in), _output_major(w_out)), as_torch(dy)

    def step(x: TorchTensor) -> TorchTensor:
        # Fresh leaves: autograd would tie old ones to the stream that they were first used on.
        leaves = [each.detach().requires_grad_() for each in (x, *parameters)]
        with torch.enable_grad():
            y = _sonic_forward(*leaves, top_k=top_k, inference=False)
            return torch.autograd.grad(y, leaves, d_y)

    return [partial(step, as_torch(x)) for x in batches]
