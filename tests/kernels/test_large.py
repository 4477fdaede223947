"""Tensors past 2³¹ elements."""

import os

import numpy as np
import paddle
import pytest
from support import assert_rows_close, assert_same_bits, call, experts_case, normal, random_routing
from support.backward import backward, experts_step

from paddle_moe import ops, reference
from paddle_moe._bench.data import read_rows
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor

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


@pytest.mark.parametrize("family", ["permute", "scatter", "masked"])
def test_fault_row_offsets_in_the_row_ops(device, random, family):
    x = to_tensor(np.tile(normal(random, "bfloat16", 125, 7168), (320, 1)))
    ids = to_tensor(np.tile(np.arange(8), (40000, 1)))
    last_choice_only = to_tensor(np.tile(np.eye(8, dtype=np.float32)[7], (40000, 1)))
    if family == "permute":
        y = ops.unpermute(*ops.permute(x, ids), last_choice_only)
    elif family == "scatter":
        offsets = to_tensor(np.arange(40000).repeat(8).reshape(-1, 8))
        rows, _, slots = ops.moe_scatter(x, to_tensor(np.full(8, 40000)), ids, offsets)
        y = ops.moe_gather(rows, last_choice_only, slots)
    else:
        rows, _, positions = ops.moe_deepgemm_permute(x, ids, 8, 40000)
        y = ops.moe_deepgemm_depermute(rows, positions, ids, last_choice_only)
    assert_same_bits(to_numpy(y), to_numpy(x))


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden", "inner"), [(7168, 8), (8, 3584)])
def test_fault_row_offsets_in_the_backward(device, random, hidden, inner):
    """Only the last tokens have a gradient, and the last expert's rows of theirs lie past 2³¹."""
    dy, case = experts_step(random, "bfloat16", 100, hidden, inner, 8, 8)
    tiled = {name: np.tile(case[name], (400, 1)) for name in ("x", "expert_ids", "weights")}
    padded_dy = np.concatenate([np.zeros((39900, hidden), dy.dtype), dy])
    large = backward(ops.fused_experts, padded_dy, {**case, **tiled})
    for name, expected in backward(ops.fused_experts, dy, case).items():
        actual = large[name][-len(expected) :]
        assert_rows_close(actual, expected.astype(np.float64), "bfloat16")


@pytest.mark.gpu
def test_fault_weight_offsets_in_the_backward(device):
    ones = np.ones((1, 4096), FLOATS["bfloat16"])
    x, w = to_tensor(ones), paddle.empty([257, 4096, 2048], "bfloat16")  # dw does not depend on w
    w.stop_gradient = False
    y = ops.grouped_gemm(x, w, to_tensor(np.array([0] * 256 + [1])))
    (dw,) = paddle.grad(y, w, to_tensor(ones[:, :2048]))
    last_of_each = np.array([1, 256, 257]) * 4096 - 1
    assert read_rows(dw, last_of_each).tolist() == [[0] * 2048, [0] * 2048, [1] * 2048]
