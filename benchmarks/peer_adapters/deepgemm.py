"""DeepGEMM's grouped FP8 GEMMs, in each of its row layouts. Written for 2.8.1."""

from __future__ import annotations

import importlib
import importlib.util
from functools import partial
from typing import NamedTuple

import paddle
import torch

from paddle_moe._bench.cases import Calls
from paddle_moe._bench.token_choice import Stored

from . import deepgemm_rows
from .operands import (
    Pair,
    Routings,
    as_torch,
    block_fp8,
    need_dtype,
    need_hopper,
    need_multiples,
    torch_routings,
)

deep_gemm = importlib.import_module(
    "deep_gemm" if importlib.util.find_spec("deep_gemm") else "vllm.third_party.deep_gemm"
)

_MOST_TOKENS_FOR_SHORT_TILES = 1024


class Layout(NamedTuple):
    """The GEMMs find a row's expert in a list ("rows"), by prefix sums ("psum") or by its batch."""

    kind: str
    alignment: int  # An expert's rows start at a multiple of this.
    shape: tuple[int, ...]  # of the rows: (rows,), or (E, rows of each) if they are "masked"


def experts(x: paddle.Tensor, routings: Routings, w_in: Stored, w_out: Stored) -> dict[str, Calls]:
    need_hopper()
    need_dtype(x, "bfloat16")
    count, hidden, inner = w_out.values.shape
    need_multiples(hidden, inner)
    deep_gemm.set_pdl(True)
    routes = torch_routings(routings)
    forward = partial(_forward, as_torch(x), block_fp8(w_in), block_fp8(w_out))
    return {
        f"{layout.kind}{layout.alignment}": [partial(forward, layout, *each) for each in routes]
        for layout in _layouts([expert_ids for _, expert_ids in routes], count)
    }


def _layouts(expert_ids: list[torch.Tensor], count: int) -> list[Layout]:
    """The buffers are just large enough for these routings, which favours DeepGEMM."""
    loads = torch.stack([ids.flatten().bincount(minlength=count) for ids in expert_ids])

    def padded(multiple: int) -> torch.Tensor:
        return (loads + multiple - 1) // multiple * multiple

    contiguous = [("rows", 128), ("psum", 128)]
    if len(expert_ids[0]) <= _MOST_TOKENS_FOR_SHORT_TILES:
        contiguous.append(("rows", 64))
    layouts = [Layout(kind, n, (int(padded(n).sum(1).max()),)) for kind, n in contiguous]
    return [*layouts, Layout("masked", 128, (count, int(padded(256).max())))]


def _forward(
    x: torch.Tensor,
    first: Pair,
    second: Pair,
    layout: Layout,
    weights: torch.Tensor,
    expert_ids: torch.Tensor,
) -> torch.Tensor:
    count = len(first[0])
    order = deepgemm_rows.sort(expert_ids, count, layout.alignment, layout.shape)
    mean_rows = -(-expert_ids.numel() // count)
    deep_gemm.set_mk_alignment_for_contiguous_layout(layout.alignment)

    def gemm(rows: Pair, matrix: Pair) -> torch.Tensor:
        out = x.new_empty(*layout.shape, matrix[0].shape[1])
        if layout.kind == "masked":
            deep_gemm.m_grouped_fp8_gemm_nt_masked(rows, matrix, out, order.ends, mean_rows)
        elif layout.kind == "psum":
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
                rows,
                matrix,
                out,
                order.ends,
                use_psum_layout=True,
                ensure_zero_padding=False,
                expected_m_for_psum_layout=mean_rows,
            )
        else:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(rows, matrix, out, order.row_experts)
        return out

    z = gemm(deepgemm_rows.scatter(x, order, layout.shape), first)
    return deepgemm_rows.combine(gemm(deepgemm_rows.swiglu(z, order), second), order, weights)
