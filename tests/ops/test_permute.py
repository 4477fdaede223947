import ml_dtypes
import numpy as np
import paddle
import pytest
from support import (
    X_IDS,
    X_ROWS,
    X_WEIGHTS,
    X,
    assert_matches_reference,
    assert_rows_close,
    assert_same_bits,
    call,
    each_dtype,
    gradients,
    normal,
)

from paddle_moe import ops, reference
from paddle_moe._dtypes import to_tensor

X_MAP = np.array([4, 1, 5, 0, 2, 3], np.int32)
FP8 = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


def unpermute_gradients(rows, row_id_map, probs, dy):
    return gradients(lambda y, p: ops.unpermute(y, to_tensor(row_id_map), p), [rows, probs], dy)


def test_example(device):
    rows, row_id_map = call(ops.permute, X, X_IDS, max_token_num=64)
    assert_same_bits(rows, X_ROWS)
    assert_same_bits(row_id_map, X_MAP)
    np.testing.assert_allclose(
        call(ops.unpermute, rows, X_MAP, X_WEIGHTS).ravel(), [10, 20, 24], 1e-6
    )
    d_rows, d_probs = unpermute_gradients(rows, X_MAP, X_WEIGHTS, np.ones_like(X))
    np.testing.assert_allclose(d_rows.ravel(), [0.25, 0.5, 0.5, 0.2, 0.75, 0.6], 1e-6)
    assert d_probs.tolist() == [[10, 10], [20, 20], [30, 30]]
    alone = call(ops.unpermute_backward, np.ones_like(X), rows, X_MAP, X_WEIGHTS)
    assert_same_bits(alone[0], d_rows)
    assert_same_bits(alone[1], d_probs)


def test_example_with_tokens_dropped(device):
    rows, row_id_map = call(ops.permute, X, X_IDS, 4)
    assert row_id_map.tolist() == [-1, 1, -1, 0, 2, 3]
    y = call(ops.unpermute, rows, row_id_map, X_WEIGHTS)
    np.testing.assert_allclose(y.ravel(), [2.5, 20, 6], 1e-6)


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"),
    [(9000, 4096, 3), (20000, 5, 8), (3000, 300, 1), (40, 200, 128), (8192, 511, 2), (8193, 7, 2)],
)
def test_sort_is_stable_across_blocks(device, random, tokens, experts, top_k):
    x, ids = normal(random, "float16", tokens, 8), random.integers(-1, experts + 1, (tokens, top_k))
    for actual, expected in zip(call(ops.permute, x, ids), reference.permute(x, ids), strict=True):
        assert_same_bits(actual, expected)


def test_one_late_token_with_the_greatest_id(device, random):
    x, ids = normal(random, "float32", 5000, 4), random.integers(0, 3, 5000)
    ids[-1] = 4095
    assert_same_bits(call(ops.permute, x, ids)[1], reference.permute(x, ids)[1])


@pytest.mark.parametrize("tokens", [0, 3])
def test_many_spare_rows_are_zero(device, tokens):
    rows, _ = call(ops.permute, X[:tokens], X_IDS[:tokens], 5000)
    assert rows.shape == (5000, 1) and not rows[2 * tokens :].any()


def test_rows_that_the_map_skips_get_zero_gradient(device):
    row_id_map = np.array([4, -1, 5, -1, 2, 3], np.int32)
    rows = X_ROWS.copy()
    rows[:2] = np.nan
    d_rows, d_probs = unpermute_gradients(rows, row_id_map, X_WEIGHTS, np.ones_like(X))
    assert d_rows[:2].tolist() == [[0], [0]] and d_probs.tolist() == [[10, 0], [0, 20], [30, 30]]


def test_a_row_past_the_end_is_marked_or_refused(device, monkeypatch):
    row_id_map = np.array([4, 1, 6, 0, 2, 3], np.int32)
    y = call(ops.unpermute, X_ROWS, row_id_map, X_WEIGHTS)
    np.testing.assert_allclose(y.ravel(), [10, 20, np.nan])
    monkeypatch.setenv("PADDLE_MOE_CHECK", "1")
    with pytest.raises(ValueError, match="row_id_map must be below 6, got 6 for token 2"):
        call(ops.unpermute, X_ROWS, row_id_map, X_WEIGHTS)


@pytest.mark.parametrize("fp8_format", FP8)
@pytest.mark.parametrize("width", [256, 253])
def test_fp8_bytes(device, fp8_format, width):
    """Every code, summed twice with weights whose products are exact, must round as NumPy does."""
    x = np.tile(np.arange(width, dtype=np.uint8), (4, 1))
    probs = np.array([[0.5, 0.5], [0.125, 0.25], [1, 0.5], [-3, -2]], np.float32)
    rows, row_id_map = call(ops.permute, x, np.array([[1, 0]] * 4))
    assert_same_bits(rows, np.tile(x, (2, 1)))
    y = call(ops.unpermute, rows, row_id_map, probs, fp8_format=fp8_format).view(FP8[fp8_format])
    exact = x.view(y.dtype).astype(np.float32) * probs.sum(axis=1, keepdims=True)
    largest = float(ml_dtypes.finfo(y.dtype).max)
    expected = np.clip(exact, -largest, largest).astype(y.dtype)
    np.testing.assert_array_equal(y.astype(np.float32), expected.astype(np.float32))


@pytest.mark.skipif(not hasattr(paddle, "float8_e4m3fn"), reason="needs Paddle 3's FP8 dtypes")
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_fp8_dtypes(dtype):
    x = paddle.to_tensor([[1.0], [2.0], [4.0]]).astype(dtype)
    x.stop_gradient = False
    probs = paddle.to_tensor([[0.5, 1], [0.25, 0.25], [1, 1]], stop_gradient=False)
    y = ops.unpermute(*ops.permute(x, to_tensor(X_IDS)), probs)
    assert y.dtype == x.dtype and y.astype("float32").tolist() == [[1.5], [1], [8]]
    y.backward(paddle.ones([3, 1]).astype(dtype))
    assert x.grad.astype("float32").tolist() == [[1.5], [0.5], [2]]
    assert probs.grad.tolist() == [[1, 1], [2, 2], [4, 4]]


def test_theirs_ignores_probs_with_one_choice(device):
    row_id_map, probs = np.array([2, 0, 1], np.int32), np.array([[0.5], [2], [3]], np.float32)
    assert call(ops.unpermute, X, row_id_map, probs).ravel().tolist() == [15, 20, 60]
    assert unpermute_gradients(X, row_id_map, probs, np.ones_like(X))[1].tolist() == [
        [30],
        [10],
        [20],
    ]


@each_dtype
@pytest.mark.parametrize("width", [1, 1025, 8200, 20000])
def test_theirs_needs_rows_that_fill_16_bytes(device, random, dtype, width):
    x, dy = normal(random, dtype, 3, width), normal(random, dtype, 3, width)
    rows, row_id_map = call(ops.permute, x, X_IDS)
    assert_same_bits(rows, reference.permute(x, X_IDS)[0])
    assert_matches_reference("unpermute", rows, row_id_map, X_WEIGHTS)
    expected = reference.unpermute_backward(dy, rows, row_id_map, X_WEIGHTS)
    for actual, exact in zip(
        unpermute_gradients(rows, row_id_map, X_WEIGHTS, dy), expected, strict=True
    ):
        assert_rows_close(actual, exact)


@pytest.mark.parametrize(("tokens", "top_k"), [(2500, 1), (1100, 3)])
def test_rows_of_many_megabytes_with_dropped_ids(device, random, tokens, top_k):
    """Large enough for the GPU to prefetch in bursts and to share a row between blocks."""
    x = normal(random, "float16", tokens, 4104)
    indices = random.integers(-1, 700, (tokens, top_k))
    rows, row_id_map = call(ops.permute, x, indices)
    expected_rows, expected_map = reference.permute(x, indices)
    assert np.array_equal(row_id_map, expected_map)
    assert np.array_equal(rows, expected_rows)
