import numpy as np
import pytest
from support import call, each_dtype, normal

from paddle_moe import ops, reference


def assert_routes_like_reference(logits, top_k, **options):
    weights, ids = call(ops.route, logits, top_k, **options)
    expected_weights, expected_ids = reference.route(logits, top_k, **options)
    assert (weights.dtype, ids.dtype) == (np.float32, np.int32)
    np.testing.assert_array_equal(ids, expected_ids)
    np.testing.assert_allclose(weights, expected_weights, rtol=1e-5)


@each_dtype
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"),
    [(1, 1, 1), (19, 3, 3), (111, 33, 5), (989, 160, 10), (7, 4096, 128), (0, 8, 2)],
)
def test_sizes(device, random, dtype, scoring, tokens, experts, top_k):
    assert_routes_like_reference(normal(random, dtype, tokens, experts), top_k, scoring=scoring)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("group_score", ["top2", "max"])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("experts", "num_groups", "top_groups", "top_k"),
    [(256, 8, 4, 8), (21, 7, 2, 6), (80, 40, 33, 7), (6, 6, 3, 2), (4096, 4096, 9, 9)],
)
def test_every_option(
    device, random, scoring, group_score, biased, experts, num_groups, top_groups, top_k
):
    bias_scale = 0.3 if scoring == "sigmoid" else 1 / experts
    assert_routes_like_reference(
        normal(random, "float32", 37, experts),
        top_k,
        scoring=scoring,
        renormalize=True,
        selection_bias=normal(random, "float32", experts, scale=bias_scale) if biased else None,
        num_groups=num_groups,
        top_groups=top_groups,
        group_score=group_score,
        scale=2.5,
        mask=random.random(37) < 0.8,
    )


def test_lower_id_wins_a_tie(device):
    logits = np.zeros((2, 70), np.float32)
    logits[0, ::2] = -0.0
    logits[1, [69, 37, 5]] = 1
    assert call(ops.route, logits, 4)[1].tolist() == [[0, 1, 2, 3], [5, 37, 69, 0]]


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_saturated_scores_keep_the_order_of_their_logits(device, scoring):
    logits = np.array([[-300, -200, 50, 300]], np.float32)
    assert call(ops.route, logits, 4, scoring)[1].tolist() == [[3, 2, 1, 0]]


def test_leading_axes_are_kept(device, random):
    logits, mask = normal(random, "float32", 2, 5, 8), random.random((2, 5)) < 0.5
    _, ids = call(ops.route, logits, 3, mask=mask)
    _, expected = reference.route(logits.reshape(10, 8), 3, mask=mask.ravel())
    np.testing.assert_array_equal(ids, expected.reshape(2, 5, 3))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("grouped", [False, True])
def test_fault_nan_logits_give_distinct_ids_in_range(device, random, scoring, grouped):
    logits = normal(random, "float32", 4, 40)
    logits[0], logits[1], logits[2, 17] = np.nan, -np.inf, np.inf
    groups = {"num_groups": 4, "top_groups": 2, "selection_bias": np.zeros(40, np.float32)}
    options = {"scoring": scoring, **(groups if grouped else {})}
    weights, ids = call(ops.route, logits, 6, **options)
    assert all(len(set(row)) == 6 and row.min() >= 0 and row.max() < 40 for row in ids)
    expected_weights, expected_ids = reference.route(logits[3:], 6, **options)
    np.testing.assert_array_equal(ids[3:], expected_ids)
    np.testing.assert_allclose(weights[3:], expected_weights, rtol=1e-5)


def test_fault_rejected_groups_lose_to_negative_scores(device):
    bias = np.array([-1, -1.1, -2, -2], np.float32)
    logits = np.zeros((1, 4), np.float32)
    weights, ids = call(ops.route, logits, 2, "sigmoid", selection_bias=bias, num_groups=2)
    assert (ids.tolist(), weights.tolist()) == ([[0, 1]], [[0.5, 0.5]])


def test_fault_all_negative_logits(device):
    logits = np.array([[-4, -1, -3, -2, -9, -9]], np.float32)
    weights, ids = call(ops.route, logits, 2, renormalize=True)
    assert ids.tolist() == [[1, 3]]
    np.testing.assert_allclose(weights, [[0.731, 0.269]], atol=1e-3)
