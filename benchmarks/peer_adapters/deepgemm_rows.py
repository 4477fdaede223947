"""DeepGEMM has only GEMMs. These Triton kernels sort, quantise, activate and sum its rows.

A buffer of rows has the shape (rows,), or (E, rows of each). Its last size is called the pitch.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .operands import GROUP, Pair

_COUNTER_STRIDE = 32  # Each counter has a cache line, so that atomic additions do not queue.
_MOST_PAIRS_FOR_ONE_PROGRAM = 2048
_PAIRS_OF_A_PROGRAM = 512
_SWIGLU_ROWS = 32


class Order(NamedTuple):
    pair_rows: torch.Tensor  # [T, K]
    row_experts: torch.Tensor  # −1 for padding
    ends: torch.Tensor  # of each expert's rows: in the buffer, or in its own batch if it has one


@triton.jit
def _sort(
    ids: tl.tensor,
    counters: tl.tensor,
    pair_rows: tl.tensor,
    row_experts: tl.tensor,
    ends: tl.tensor,
    pairs: int,
    batch_rows: int,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    STRIDE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNT: tl.constexpr,
    PLACE: tl.constexpr,
) -> None:
    """One program both counts and places. Several need a launch for each step."""
    pair, lane = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, LANES)
    live = pair < pairs
    expert = tl.load(ids + pair, live, 0)
    if COUNT and PLACE:
        tl.store(counters + lane * STRIDE, 0)
        tl.debug_barrier()
    if COUNT:
        row = tl.atomic_add(counters + expert * STRIDE, 1, live, sem="relaxed")
    else:
        row = tl.load(pair_rows + pair, live, 0)
    if PLACE:
        tl.debug_barrier()
        load = tl.load(counters + lane * STRIDE, volatile=True)
        padded = tl.maximum(tl.cdiv(load, ALIGNMENT) * ALIGNMENT, batch_rows)
        start = tl.cumsum(padded, 0) - padded
        row += tl.gather(start, expert, 0)
        tl.store(row_experts + row, expert, live)
        if tl.program_id(0) == 0:
            tl.store(ends + lane, tl.where(batch_rows > 0, load, start + load), lane < EXPERTS)
    tl.store(pair_rows + pair, row, live)


def sort(expert_ids: torch.Tensor, experts: int, alignment: int, shape: tuple[int, ...]) -> Order:
    pairs, lanes = expert_ids.numel(), triton.next_power_of_2(experts)
    padding = expert_ids.new_full((math.prod(shape),), -1)
    order = Order(torch.empty_like(expert_ids), padding, expert_ids.new_empty(experts))
    counters = expert_ids.new_empty(lanes * _COUNTER_STRIDE)
    sizes = pairs, shape[1] if len(shape) == 2 else 0, experts, lanes, _COUNTER_STRIDE, alignment
    arguments = expert_ids, counters, *order, *sizes
    if pairs <= _MOST_PAIRS_FOR_ONE_PROGRAM:
        block = max(128, triton.next_power_of_2(pairs))
        _sort[(1,)](*arguments, block, True, True, num_warps=min(16, block // 32))
    else:
        counters.zero_()
        launch = _sort[(triton.cdiv(pairs, _PAIRS_OF_A_PROGRAM),)]
        launch(*arguments, _PAIRS_OF_A_PROGRAM, True, False)
        launch(*arguments, _PAIRS_OF_A_PROGRAM, False, True)
    return order


@triton.jit
def _quantize(groups: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    scale = tl.maximum(tl.max(tl.abs(groups), 1), 1e-10) / 448.0
    return (groups * (1 / scale)[:, None]).to(tl.float8e4nv), scale


@triton.jit
def _scale_offset(row: tl.tensor, group: tl.tensor, pitch: int, GROUPS: tl.constexpr) -> tl.tensor:
    return (row // pitch * GROUPS + group) * pitch + row % pitch


def _fp8_rows(like: torch.Tensor, shape: tuple[int, ...], width: int) -> Pair:
    """DeepGEMM would launch a transpose for scales that are not column-major."""
    scales = like.new_empty(*shape[:-1], width // GROUP, shape[-1], dtype=torch.float32)
    return like.new_empty(*shape, width, dtype=torch.float8_e4m3fn), scales.mT


@triton.jit
def _scatter(
    x: tl.tensor,
    pair_rows: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    pitch: int,
    H: tl.constexpr,
    K: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    token, part = tl.program_id(0) // (H // 128 // GROUPS), tl.program_id(0) % (H // 128 // GROUPS)
    group = part * GROUPS + tl.arange(0, GROUPS)
    column = group[:, None] * 128 + tl.arange(0, 128)
    codes, scale = _quantize(tl.load(x + token.to(tl.int64) * H + column).to(tl.float32))
    for k in tl.static_range(K):
        row = tl.load(pair_rows + token * K + k)
        tl.store(values + row.to(tl.int64) * H + column, codes)
        tl.store(scales + _scale_offset(row, group, pitch, H // 128), scale)


def scatter(x: torch.Tensor, order: Order, shape: tuple[int, ...]) -> Pair:
    """Quantises each token once, and writes it to its K rows."""
    (tokens, hidden), top_k = x.shape, order.pair_rows.shape[1]
    rows, groups = _fp8_rows(x, shape, hidden), math.gcd(4, hidden // GROUP)
    launch = _scatter[(tokens * hidden // GROUP // groups,)]
    launch(x, order.pair_rows, *rows, shape[-1], hidden, top_k, groups, num_warps=1)
    return rows


@triton.jit
def _swiglu(
    z: tl.tensor,
    row_experts: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    pitch: int,
    INNER: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) // (INNER // 128) * ROWS + tl.arange(0, ROWS)
    group = tl.program_id(0) % (INNER // 128)
    live = tl.load(row_experts + row) >= 0
    start, column = row.to(tl.int64)[:, None] * INNER, group * 128 + tl.arange(0, 128)
    gate = tl.load(z + 2 * start + column, live[:, None], 0.0).to(tl.float32)
    up = tl.load(z + 2 * start + INNER + column, live[:, None], 0.0).to(tl.float32)
    codes, scale = _quantize(gate * tl.sigmoid(gate) * up)
    tl.store(values + start + column, codes, live[:, None])
    tl.store(scales + _scale_offset(row, group, pitch, INNER // 128), scale, live)


def swiglu(z: torch.Tensor, order: Order) -> Pair:
    shape, inner = z.shape[:-1], z.shape[-1] // 2
    rows = _fp8_rows(z, shape, inner)
    launch = _swiglu[(math.prod(shape) // _SWIGLU_ROWS * inner // GROUP,)]
    launch(z, order.row_experts, *rows, shape[-1], inner, _SWIGLU_ROWS)
    return rows


@triton.jit
def _combine(
    rows: tl.tensor,
    pair_rows: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0) // (H // BLOCK)
    column = tl.program_id(0) % (H // BLOCK) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for k in tl.static_range(K):
        row = tl.load(pair_rows + token * K + k).to(tl.int64)
        total += tl.load(rows + row * H + column).to(tl.float32) * tl.load(weights + token * K + k)
    tl.store(y + token.to(tl.int64) * H + column, total)


def combine(rows: torch.Tensor, order: Order, weights: torch.Tensor) -> torch.Tensor:
    (tokens, top_k), hidden = weights.shape, rows.shape[-1]
    y, block = rows.new_empty(tokens, hidden), math.gcd(512, hidden)
    launch = _combine[(tokens * hidden // block,)]
    launch(rows, order.pair_rows, weights, y, hidden, top_k, block, num_warps=2)
    return y
