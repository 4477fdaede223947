"""The gradients of `grouped_gemm` and `masked_grouped_gemm`."""

import numpy as np
import pytest
from support import ACTIVATIONS, each_dtype
from support.backward import (
    RAGGED_COUNTS,
    assert_gradients_match_reference,
    assert_same_gradients,
    backward,
    gemm_step,
)

from paddle_moe import ops

each_layout = pytest.mark.parametrize("name", ["grouped_gemm", "masked_grouped_gemm"])
each_order = pytest.mark.parametrize("trans_b", [False, True])


def step_with_spare_rows(random, name, dtype, counts, *sizes, **options):
    """dy, the arguments, and each row's expert: −1 for a spare row, where x and dy are NaN."""
    counts = np.asarray(counts)
    if name == "grouped_gemm":
        owners = np.append(np.repeat(np.arange(len(counts)), counts), [-1] * 21)
    else:
        used = np.arange(counts.max() + 3) < counts[:, None]
        owners = np.where(used, np.arange(len(counts))[:, None], -1)
    dy, case = gemm_step(random, dtype, owners.shape, counts, *sizes, **options)
    dy[owners < 0] = case["x"][owners < 0] = np.nan
    return dy, case, owners


def check(random, name, dtype, *sizes, bias=True, **options):
    dy, case, owners = step_with_spare_rows(random, name, dtype, *sizes, **options)
    found = assert_gradients_match_reference(
        name, dtype, dy, case if bias else {**case, "bias": None}
    )
    assert not found["x"][owners < 0].any()


@each_layout
@each_dtype
@each_order
@pytest.mark.parametrize("sizes", [(72, 40), (37, 19)], ids=str)
def test_product_alone(device, random, name, dtype, trans_b, sizes):
    check(random, name, dtype, [19, 0, 111, 1], *sizes, bias=False, trans_b=trans_b)


@each_layout
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "trans_b"), [("bfloat16", False), ("float32", True)])
def test_bias_and_activation(device, random, name, activation, dtype, trans_b):
    check(random, name, dtype, [19, 0, 70], 72, 48, trans_b=trans_b, activation=activation)


@each_order
@pytest.mark.parametrize(
    ("name", "dtype", "depth", "columns", "activation"),
    [
        ("grouped_gemm", "bfloat16", 200, 272, "swiglu"),
        ("grouped_gemm", "bfloat16", 520, 328, None),
        ("grouped_gemm", "float16", 136, 200, "silu"),
        ("masked_grouped_gemm", "bfloat16", 72, 80, "swiglu"),
    ],
)
def test_ragged_experts(device, random, name, dtype, depth, columns, activation, trans_b):
    options = {"trans_b": trans_b, "activation": activation}
    check(random, name, dtype, RAGGED_COUNTS, depth, columns, **options)


@each_layout
@each_order
def test_a_nan_row_reaches_only_its_own_expert(device, random, name, trans_b):
    dy, case, owners = step_with_spare_rows(
        random, name, "bfloat16", [17, 65, 1, 63, 15], 72, 40, trans_b=trans_b
    )
    clean = backward(getattr(ops, name), dy, case)
    sick = np.isin(owners, [1, 3])
    dy[sick] = case["x"][sick] = np.nan
    found = backward(getattr(ops, name), dy, case)
    assert np.isnan(found["w"][1].astype(np.float32)).all()

    def spared(gradients):
        return {"x": gradients["x"][~sick], "w": gradients["w"][::2], "b": gradients["bias"][::2]}

    assert_same_gradients(spared(found), spared(clean))


@each_dtype
@each_order
def test_fault_an_empty_experts_gradient_is_zero(device, random, dtype, trans_b):
    dy, case = gemm_step(random, dtype, [3], [2, 0, 1], 64, 64, trans_b)
    dy[:] = case["x"][:] = 1
    found = backward(ops.grouped_gemm, dy, case)
    assert (found["w"] == np.reshape([2, 0, 1], (3, 1, 1))).all()
    assert (found["bias"] == np.reshape([2, 0, 1], (3, 1))).all()


@pytest.mark.parametrize(
    ("name", "rows"),
    [("grouped_gemm", [0]), ("grouped_gemm", [5]), ("masked_grouped_gemm", [3, 0])],
    ids=str,
)
def test_fault_no_rows_give_zero_gradients(device, random, name, rows):
    step = gemm_step(random, "bfloat16", rows, [0, 0, 0], 64, 32, activation="swiglu")
    found = assert_gradients_match_reference(name, "bfloat16", *step)
    assert not any(gradient.any() for gradient in found.values())
