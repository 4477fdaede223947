import numpy as np
import pytest
from support import (
    X_IDS,
    X_OFFSETS,
    X_ROWS,
    X_SLOTS,
    X_WEIGHTS,
    X,
    assert_matches_reference,
    assert_same_bits,
    call,
    normal,
)

from paddle_moe import ops, reference

X_COUNTS = np.array([2, 2, 2], np.int32)


def test_gating_example(device):
    logits = np.log(np.array([[1, 2, 2, 3]] * 2, np.float32))
    counts, scores, assignments, offsets = call(
        ops.top_k_gating, logits, 2, np.array([False, True])
    )
    assert counts.tolist() == [0, 1, 0, 1]
    np.testing.assert_allclose(scores, [[0, 0], [0.375, 0.25]], 1e-6)
    assert (assignments.tolist(), offsets.tolist()) == ([[-1, -1], [3, 1]], [[-1, -1], [0, 0]])


def test_scatter_and_gather_example(device):
    rows, ends, slots = call(ops.moe_scatter, X, X_COUNTS, X_IDS, X_OFFSETS)
    assert_same_bits(rows, X_ROWS)
    assert_same_bits(ends, np.array([2, 4, 6], np.int64))
    assert_same_bits(slots, X_SLOTS)
    for normalize, expected in ((False, [10, 20, 24]), (True, [10, 20, 30])):
        y = call(ops.moe_gather, rows, X_WEIGHTS, slots, normalize)
        np.testing.assert_allclose(y.ravel(), expected, 1e-6)


def test_offsets_need_not_follow_token_order(device):
    rows, _, _ = call(ops.moe_scatter, X, X_COUNTS, X_IDS, 1 - X_OFFSETS)
    assert rows.ravel().tolist() == [20, 10, 30, 20, 30, 10]


def test_normalising_counts_only_kept_scores(device):
    slots = np.array([[4, -1], [-1, -1], [5, 3]], np.int32)
    scores = np.array([[0.25, 0.75], [1, 1], [-1, 0.5]], np.float32)
    assert call(ops.moe_gather, X_ROWS, scores, slots, True).ravel().tolist() == [10, 0, -15]


@pytest.mark.parametrize(
    ("counts", "slots"),
    [
        ([2, 1, 2], [[3, 0], [1, 2], [4, -1]]),
        ([2, 3, 2**62], [[5, 0], [1, 2], [-1, 3]]),
        ([-7, 2, 2], [[2, -1], [-1, 0], [3, 1]]),
    ],
)
def test_offsets_outside_the_counts_are_marked_or_refused(device, monkeypatch, counts, slots):
    assert call(ops.moe_scatter, X, np.array(counts), X_IDS, X_OFFSETS)[2].tolist() == slots
    monkeypatch.setenv("PADDLE_MOE_CHECK", "1")
    with pytest.raises(ValueError, match="got no row of expert .* outside expert_counts"):
        call(ops.moe_scatter, X, np.array(counts), X_IDS, X_OFFSETS)


@pytest.mark.parametrize(
    ("tokens", "hidden", "experts", "top_k"),
    [(19, 16, 8, 3), (19, 12296, 8, 2), (2500, 8, 257, 6), (2500, 8, 4096, 2)],
    ids=["three choices", "wide rows", "257 experts", "4096 experts"],
)
def test_theirs_takes_few_sizes(device, random, tokens, hidden, experts, top_k):
    x, logits = (
        normal(random, "float16", tokens, hidden),
        normal(random, "float32", tokens, experts),
    )
    counts, scores, assignments, offsets = call(ops.top_k_gating, logits, top_k)
    expected_counts, _, *expected_pairs = reference.top_k_gating(logits, top_k)
    scattered = call(ops.moe_scatter, x, counts, assignments, offsets)
    for actual, expected in zip(
        scattered, reference.moe_scatter(x, expected_counts, *expected_pairs), strict=True
    ):
        assert_same_bits(actual, expected)
    assert_matches_reference("moe_gather", scattered[0], scores, scattered[2], True)
