import numpy as np
import pytest
from support import (
    assert_matches_reference,
    assert_rows_close,
    assert_same_bits,
    call,
    each_dtype,
    normal,
)

from paddle_moe import ops, reference


def test_example(device):
    x, weights = np.array([[1, 2]], np.float32), np.array([[3, 4], [5, 6]], np.float32)
    assert call(ops.dsv3_router_gemm, x, weights).tolist() == [[11, 17]]


@each_dtype
@pytest.mark.parametrize("float32_weights", [False, True])
@pytest.mark.parametrize(
    "sizes",  # T, H, E
    [
        (0, 8, 3),
        (1, 64, 8),
        (9, 2888, 1),
        (17, 1160, 33),
        (3, 16392, 40),
        (15, 200, 251),
        (2, 1160, 541),
        (16, 72, 777),
        (111, 989, 19),
        (300, 136, 160),
        (700, 1160, 263),
    ],
    ids=str,
)
def test_any_size_and_dtype(device, random, dtype, float32_weights, sizes):
    tokens, hidden, experts = sizes
    x = normal(random, dtype, tokens, hidden)
    weights_dtype = "float32" if float32_weights else dtype
    weights = normal(random, weights_dtype, experts, hidden, scale=hidden**-0.5)
    bias = normal(random, weights_dtype, experts)
    assert assert_matches_reference("router_gemm", x, weights, bias=bias).dtype == x.dtype
    logits = call(ops.router_gemm, x, weights, "float32")
    assert logits.dtype == np.float32
    assert_rows_close(logits, reference.router_gemm(x, weights))


@pytest.mark.parametrize("experts", [256, 384])
@pytest.mark.parametrize("tokens", [1, 8, 16, 33, 100, 200, 500, 1100, 2100, 4000, 8200])
def test_deepseek_sizes_give_the_same_bits_twice(device, random, tokens, experts):
    x = normal(random, "bfloat16", tokens, 7168)
    weights = normal(random, "bfloat16", experts, 7168, scale=7168**-0.5)
    logits = call(ops.router_gemm, x, weights, "float32")
    assert_rows_close(logits, reference.router_gemm(x, weights))
    assert_same_bits(call(ops.router_gemm, x, weights, "float32"), logits)


@pytest.mark.parametrize("tokens", [5, 40, 900])
def test_nan_stays_in_its_token(device, random, tokens):
    x, weights = normal(random, "bfloat16", tokens, 1096), normal(random, "bfloat16", 24, 1096)
    x[3, 0] = np.nan
    nan_rows = np.isnan(call(ops.router_gemm, x, weights, "float32")).any(axis=1)
    assert np.flatnonzero(nan_rows).tolist() == [3]
