"""Tensors past 2³¹ elements."""

import os

import numpy as np
import pytest
from support import assert_rows_close, assert_same_bits, call, experts_case, random_routing

from paddle_moe import ops, reference
from paddle_moe._dtypes import FLOATS

MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
pytestmark = [pytest.mark.large, pytest.mark.skipif(MEMORY < 15e9, reason="needs 16 GB of memory")]


def test_fault_row_offsets(device, random):
    case = experts_case(random, "bfloat16", 100, 7168, 8, 8, 8)
    case["x"] = np.tile(case["x"], (400, 1))
    case["expert_ids"], case["weights"] = random_routing(random, 40000, 8, 8)

    def tokens(rows):
        return {**case, **{name: case[name][rows] for name in ("x", "expert_ids", "weights")}}

    y = call(ops.fused_experts, **case)
    assert_rows_close(y[-9:], reference.fused_experts(**tokens(slice(-9, None))))
    for half in (slice(20000), slice(20000, None)):
        compare = assert_rows_close if device == "cpu" else assert_same_bits  # BLAS sums by shape
        compare(y[half][::97], call(ops.fused_experts, **tokens(half))[::97])


def test_fault_weight_offsets(device):
    w = np.zeros((257, 4096, 2048), FLOATS["bfloat16"])
    w[256] = 1
    counts = np.array([0] * 256 + [1])
    assert (call(ops.grouped_gemm, np.ones((1, 4096), w.dtype), w, counts) == 4096).all()
