"""The gradients of the scatter and masked families' copies and sums."""

import numpy as np
import paddle
import pytest
from support import X_ROWS, X_SLOTS, X_WEIGHTS, each_dtype, normal, random_routing
from support.backward import (
    assert_gradients_close,
    assert_gradients_match_reference,
    assert_same_gradients,
    backward,
    each_tracer,
    upload,
)

from paddle_moe import ops, reference, reference_gradients

EXPERTS = 130
each_size = pytest.mark.parametrize(
    ("tokens", "hidden", "top_k"),
    [(0, 16, 2), (111, 37, 3), (300, 72, 8), (19, 4104, 2), (5, 16, 128)],
)


def routing_with_drops(random, tokens, top_k):
    ids, weights = random_routing(random, tokens, EXPERTS, top_k)
    ids[random.random(ids.shape) < 0.2] = -1
    ids[1:2] = EXPERTS
    return ids, weights * random.uniform(0.5, 2, (tokens, 1)).astype(np.float32)


def scatter_case(random, dtype, tokens, hidden, top_k):
    """The arguments of `moe_scatter` and of `moe_gather`, and the spare rows, which are NaN."""
    (ids, scores), x = (
        routing_with_drops(random, tokens, top_k),
        normal(random, dtype, tokens, hidden),
    )
    _, counts, offsets = reference.moe_deepgemm_permute(x[:, :1], ids, EXPERTS, tokens)
    copy = {"activations": x, "expert_counts": counts, "assignments": ids, "offsets": offsets}
    rows, spare = normal(random, dtype, ids.size, hidden), np.arange(ids.size) >= counts.sum()
    rows[spare] = np.nan
    slots = reference.moe_scatter(**copy)[2]
    return copy, {"moe_output": rows, "scores": scores, "mapped_slots": slots}, spare


def masked_case(random, dtype, tokens, hidden, top_k):
    """The same for the masked layout, with too few rows for the busiest experts."""
    (ids, weights), x = (
        routing_with_drops(random, tokens, top_k),
        normal(random, dtype, tokens, hidden),
    )
    capacity = ids.size // EXPERTS + 1
    copy = {"x": x, "topk_idx": ids, "num_experts": EXPERTS, "max_tokens_per_expert": capacity}
    rows, counts, positions = reference.moe_deepgemm_permute(**copy)
    rows, spare = normal(random, dtype, *rows.shape), np.arange(capacity) >= counts[:, None]
    rows[spare] = np.nan
    indices = {"permute_indices_per_token": positions, "topk_idx": ids}
    return copy, {"ffn_out": rows, **indices, "topk_weights": weights}, spare


@each_dtype
@each_size
def test_scatter_and_gather(device, random, dtype, tokens, hidden, top_k):
    copy, gather, spare = scatter_case(random, dtype, tokens, hidden, top_k)
    assert_gradients_match_reference("moe_scatter", dtype, gather["moe_output"], copy)
    for normalize in (False, True):
        case = {**gather, "normalize_scores": normalize}
        found = assert_gradients_match_reference("moe_gather", dtype, copy["activations"], case)
        assert not found["moe_output"][spare].any()
        assert not found["scores"][gather["mapped_slots"] < 0].any()


@each_dtype
@each_size
def test_masked_permute_and_depermute(device, random, dtype, tokens, hidden, top_k):
    copy, gather, spare = masked_case(random, dtype, tokens, hidden, top_k)
    assert_gradients_match_reference("moe_deepgemm_permute", dtype, gather["ffn_out"], copy)
    found = assert_gradients_match_reference("moe_deepgemm_depermute", dtype, copy["x"], gather)
    assert not found["ffn_out"][spare].any()
    assert not found["topk_weights"][gather["permute_indices_per_token"] < 0].any()


def test_scores_that_do_not_sum_above_zero_are_not_normalised(device):
    slots = np.array([[4, -1], [1, 2], [5, 3]], np.int64)
    scores = np.array([[0.25, np.nan], [0.5, -0.5], [-1, 0.5]], np.float32)
    case = {"moe_output": X_ROWS, "scores": scores, "mapped_slots": slots, "normalize_scores": True}
    found = backward(ops.moe_gather, np.ones((3, 1), np.float32), case)
    assert found["moe_output"].ravel().tolist() == [0, 0.5, -0.5, 0.5, 1, -1]
    assert found["scores"].tolist() == [[0, 0], [20, 20], [30, 30]]


def test_half_precision_scores(device, random):
    copy, gather, _ = scatter_case(random, "bfloat16", 111, 72, 3)
    dy = copy["activations"]
    gather |= {"scores": gather["scores"].astype(dy.dtype), "normalize_scores": True}
    assert_gradients_match_reference("moe_gather", "bfloat16", dy, gather)


def test_a_shared_row_is_refused_when_checking(device, monkeypatch):
    monkeypatch.setenv("PADDLE_MOE_CHECK", "1")
    case = {"moe_output": X_ROWS, "scores": X_WEIGHTS, "mapped_slots": np.minimum(X_SLOTS, 4)}
    y = ops.moe_gather(**upload(case)[0])
    with pytest.raises((ValueError, OSError), match="mapped_slots must name no row twice .* got 4"):
        y.backward(paddle.to_tensor(np.ones((3, 1), np.float32)))


def test_integer_results_take_no_gradient(device, random):
    for op, make in ((ops.moe_scatter, scatter_case), (ops.moe_deepgemm_permute, masked_case)):
        results = op(**upload(make(random, "float32", 5, 8, 2)[0])[0])
        assert [each.stop_gradient for each in results] == [False, True, True]


def through_scatter(x, weights, ids, w):
    _, counts, offsets = ops.moe_deepgemm_permute(x, ids, 4, 40)
    rows, _, slots = ops.moe_scatter(x, counts, ids, offsets)
    return ops.moe_gather(ops.grouped_gemm(rows, w, counts), weights, slots)


def through_masked(x, weights, ids, w):
    rows, counts, positions = ops.moe_deepgemm_permute(x, ids, 4, 40)
    rows = ops.masked_grouped_gemm(rows, w, counts)
    return ops.moe_deepgemm_depermute(rows, positions, ids, weights)


def through_permute(x, weights, ids, w):
    counts = ops.moe_deepgemm_permute(x, ids, 4, 40)[1]
    rows, row_id_map = ops.permute(x, ids)
    return ops.unpermute(ops.grouped_gemm(rows, w, counts), row_id_map, weights)


each_pipeline = pytest.mark.parametrize(
    "pipeline", [through_scatter, through_masked, through_permute]
)


def pipeline_step(random, dtype):
    ids, weights = random_routing(random, 37, 4, 2)
    ids[::5, 0] = -1
    x, dy = normal(random, dtype, 2, 37, 24)
    return dy, {"x": x, "weights": weights, "ids": ids, "w": normal(random, dtype, 4, 24, 24)}


@each_dtype
@each_pipeline
def test_a_whole_family(device, random, dtype, pipeline):
    dy, case = pipeline_step(random, dtype)
    identities = np.tile(np.eye(24), (4, 1, 1))
    experts = case["x"], case["ids"], case["weights"], case["w"], identities
    whole = reference_gradients.fused_experts(dy, *experts, activation=None)
    expected = {"x": whole["x"], "weights": whole["weights"], "w": whole["w_in"]}
    assert_gradients_close(backward(pipeline, dy, case), expected, dtype)


@each_pipeline
@pytest.mark.parametrize("frozen", [[], ["x"], ["weights"], ["x", "w"]], ids=str)
@each_tracer
def test_a_whole_family_under_to_static(random, pipeline, frozen, to_static):
    dy, case = pipeline_step(random, "float32")
    static = to_static(pipeline)
    assert_same_gradients(backward(static, dy, case, frozen), backward(pipeline, dy, case, frozen))
