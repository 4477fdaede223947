import numpy as np
import pytest
from support import (
    X_IDS,
    X_OFFSETS,
    X_WEIGHTS,
    X,
    assert_matches_reference,
    assert_rows_close,
    assert_same_bits,
    call,
    each_dtype,
    normal,
    random_routing,
)

from paddle_moe import ops, reference


def test_example(device):
    rows, counts, positions = call(ops.moe_deepgemm_permute, X, X_IDS, 3, 3)
    assert rows[:, :2, 0].tolist() == [[10, 20], [20, 30], [10, 30]]
    assert_same_bits(counts, np.array([2, 2, 2], np.int32))
    assert_same_bits(positions, X_OFFSETS)
    scales = np.array([1, 2, 3], np.float32).reshape(3, 1, 1)
    scaled = call(ops.masked_grouped_gemm, rows, scales, counts)
    y = call(ops.deepgemm_depermute, scaled, positions, X_IDS, X_WEIGHTS)
    np.testing.assert_allclose(y.ravel(), [25, 30, 66], 1e-6)


@each_dtype
@pytest.mark.parametrize("trans_b", [False, True])
def test_spare_rows_never_reach_a_result(device, random, dtype, trans_b):
    counts = np.array([0, 401, 19, 1, 400])
    used = np.arange(401) < counts[:, None]
    x, w = normal(random, dtype, 5, 401, 72), normal(random, dtype, 5, 72, 72, scale=72**-0.5)
    x[~used] = np.nan
    y = call(ops.masked_grouped_gemm, x, w, counts, trans_b)
    assert_rows_close(y[used], reference.masked_grouped_gemm(x, w, counts, trans_b)[used])


def test_a_count_past_the_capacity_is_marked_or_refused(device, random, monkeypatch):
    arguments = (
        normal(random, "float16", 2, 4, 8),
        normal(random, "float16", 2, 8, 8),
        np.array([5, 0]),
    )
    if device != "cpu":
        assert np.isnan(call(ops.masked_grouped_gemm, *arguments)).all()
        monkeypatch.setenv("PADDLE_MOE_CHECK", "1")
    with pytest.raises(ValueError, match=r"at most M = 4, got counts\[0\] = 5"):
        call(ops.masked_grouped_gemm, *arguments)


def test_theirs_overflows_into_the_next_expert(device, monkeypatch):
    ids = np.array([[0], [0], [1]])
    rows, counts, positions = call(ops.moe_deepgemm_permute, X, ids, 2, 1)
    assert (rows.ravel().tolist(), counts.tolist(), positions.tolist()) == (
        [10, 30],
        [1, 1],
        [[0], [-1], [0]],
    )
    too_far, ones = np.array([[0], [1], [0]]), np.ones((3, 1), np.float32)
    y = call(ops.moe_deepgemm_depermute, rows, too_far, ids, ones)
    np.testing.assert_array_equal(y.ravel(), [10, np.nan, 30])
    monkeypatch.setenv("PADDLE_MOE_CHECK", "1")
    with pytest.raises(ValueError, match="token 1 got no row of expert 0: max_tokens_per_expert"):
        call(ops.moe_deepgemm_permute, X, ids, 2, 1)
    with pytest.raises(ValueError, match="permute_indices_per_token must be below 1, got 1"):
        call(ops.moe_deepgemm_depermute, rows, too_far, ids, ones)


@pytest.mark.parametrize("none", [-1, 3, 2**30])
def test_theirs_reads_out_of_range_for_no_expert(device, none):
    rows, ids = np.ones((3, 2, 8), np.float32), np.array([[1, none], [none, none]])
    y = call(
        ops.moe_deepgemm_depermute, rows, np.zeros_like(ids), ids, np.full((2, 2), 0.5, np.float32)
    )
    assert y.tolist() == [[0.5] * 8, [0] * 8]


@pytest.mark.parametrize(
    ("dtype", "tokens", "hidden", "top_k"),
    [
        ("float16", 19, 16, 3),
        ("float32", 19, 16, 4),
        ("float16", 5, 16384, 8),
        ("float16", 19, 21, 4),
        ("float16", 3000, 256, 8),
    ],
    ids=["three choices", "float32", "rows past shared memory", "a tail", "over 528 tokens"],
)
def test_theirs_takes_few_sizes(device, random, dtype, tokens, hidden, top_k):
    x, (ids, weights) = (
        normal(random, dtype, tokens, hidden),
        random_routing(random, tokens, 9, top_k),
    )
    rows, _, positions = call(ops.moe_deepgemm_permute, x, ids, 9, tokens)
    y = assert_matches_reference("moe_deepgemm_depermute", rows, positions, ids, weights)
    assert_rows_close(y, x)  # each token's weights sum to 1
