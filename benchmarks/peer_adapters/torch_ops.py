"""Peers that need only torch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import paddle
import torch

from paddle_moe._bench.cases import Calls

from .operands import Routings, as_torch, need_dtype, need_multiples, output_major, torch_routings


def grouped_mm_pipeline(
    x: paddle.Tensor,
    routings: Routings,
    w_in: paddle.Tensor,
    w_out: paddle.Tensor,
) -> Calls:
    """Sort, gather, two `torch._grouped_mm`, then a gather and a sum."""
    need_dtype(x, "bfloat16")
    need_multiples(x.shape[1], w_out.shape[1], of=(8, 8))
    tokens, first, second = as_torch(x), output_major(w_in).mT, output_major(w_out).mT
    every_expert = torch.arange(len(first), dtype=torch.int32, device=tokens.device)

    def forward(weights: torch.Tensor, expert_ids: torch.Tensor) -> torch.Tensor:
        row_experts, row_pairs = expert_ids.view(-1).sort()
        ends = torch.searchsorted(row_experts, every_expert, right=True, out_int32=True)
        z = torch._grouped_mm(tokens[row_pairs // expert_ids.shape[1]], first, offs=ends)
        gate, up = z.tensor_split(2, dim=1)
        scale = weights.view(-1, 1)[row_pairs].to(z.dtype)
        rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up * scale, second, offs=ends)
        pair_rows = torch.empty_like(row_pairs)
        pair_rows[row_pairs] = torch.arange(len(rows), device=rows.device)
        return rows[pair_rows.view_as(expert_ids)].sum(dim=1)

    return [partial(forward, *routing) for routing in torch_routings(routings)]


def plain_copy(size: int, count: int) -> Calls:
    """`size` bytes from one buffer to another, which is the best that moving rows could do."""
    sources = torch.randint(256, (count, size), dtype=torch.uint8, device="cuda")
    return [partial(torch.empty_like(sources[0]).copy_, source) for source in sources]


def linear(pairs: Sequence[tuple[paddle.Tensor, paddle.Tensor]]) -> Calls:
    """cuBLAS, which writes the weight's dtype, after a cast of x if that is narrower."""

    def forward(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x.to(w.dtype), w)

    return [partial(forward, as_torch(x), as_torch(w)) for x, w in pairs]


def expert_choice_pipeline(
    x: paddle.Tensor,
    gates: Sequence[paddle.Tensor],
    parameters: Sequence[paddle.Tensor],
    capacity: int,
) -> Calls:
    """topk, a gather, two `baddbmm`, and `index_add`."""
    sequences, length, hidden = x.shape
    tokens = as_torch(x).view(-1, hidden)
    w_in, b_in, w_out, b_out = map(as_torch, parameters)
    first_tokens = length * torch.arange(sequences, device="cuda").view(-1, 1)

    def forward(gate: torch.Tensor) -> torch.Tensor:
        weights, places = gate.softmax(dim=2).permute(2, 0, 1).topk(capacity, sorted=False)
        rows = (places + first_tokens).reshape(len(w_in), -1)
        intermediate = torch.nn.functional.gelu(torch.baddbmm(b_in, tokens[rows], w_in))
        outputs = torch.baddbmm(b_out, intermediate, w_out) * weights.reshape(*rows.shape, 1)
        return tokens.index_add(0, rows.view(-1), outputs.view(-1, hidden))

    return [partial(forward, as_torch(gate)) for gate in gates]
