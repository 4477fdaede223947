"""The gradients of `router_gemm`, `route` and `top_k_gating`."""

import numpy as np
import pytest
from support import each_dtype, normal
from support.backward import (
    assert_gradients_close,
    assert_gradients_match_reference,
    assert_parts_close,
    backward,
    upload,
)

from paddle_moe import ops, reference_gradients


def router_case(random, dtype, batch, hidden, experts, weights_dtype):
    return {
        "hidden_states": normal(random, dtype, *batch, hidden),
        "router_weights": normal(random, weights_dtype, experts, hidden, scale=hidden**-0.5),
        "bias": normal(random, weights_dtype, experts),
    }


@each_dtype
@pytest.mark.parametrize(
    ("batch", "hidden", "experts"),
    [((0,), 64, 8), ((1,), 64, 8), ((3, 37), 37, 5), ((111,), 72, 3), ((1100,), 520, 136)],
    ids=str,
)
def test_router_gemm_with_float32_logits(device, random, dtype, batch, hidden, experts):
    case = router_case(random, dtype, batch, hidden, experts, dtype)
    dy = normal(random, "float32", *batch, experts)
    found = assert_gradients_match_reference("router_gemm", dtype, dy, case, out_dtype="float32")
    expected = reference_gradients.router_gemm(dy, **case)["router_weights"]
    assert_parts_close("router_weights", found["router_weights"], expected, dtype, experts)


@each_dtype
def test_router_gemm_in_one_dtype(device, random, dtype):
    case = {**router_case(random, dtype, (211,), 200, 24, dtype), "bias": None}
    assert_gradients_match_reference("router_gemm", dtype, normal(random, dtype, 211, 24), case)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("out_dtype", [None, "float32"])
def test_router_gemm_with_float32_weights(device, random, dtype, out_dtype):
    case = router_case(random, dtype, (211,), 200, 24, "float32")
    dy = normal(random, out_dtype or dtype, 211, 24)
    assert_gradients_match_reference("router_gemm", dtype, dy, case, out_dtype=out_dtype)


@each_dtype
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_route_with_every_option(device, random, dtype, scoring, renormalize):
    mask = random.random(111) < 0.8
    case = {
        "logits": normal(random, dtype, 111, 24),
        "top_k": 3,
        "scoring": scoring,
        "renormalize": renormalize,
        "selection_bias": normal(random, "float32", 24, scale=0.05),
        "num_groups": 4,
        "top_groups": 2,
        "scale": 2.5,
        "mask": mask,
    }
    case["logits"][np.flatnonzero(~mask)[0]] = np.nan
    dy = normal(random, "float32", 111, 3)
    dy[~mask] = np.nan
    with np.errstate(invalid="ignore"):
        found = assert_gradients_match_reference("route", dtype, dy, case)
    assert not found["logits"][~mask].any()


@pytest.mark.parametrize("options", [{}, {"scoring": "sigmoid", "renormalize": True}], ids=str)
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"),
    [(0, 8, 2), (1, 3, 3), (19, 160, 10), (19, 513, 128), (5, 4096, 33), (2500, 8, 2)],
)
def test_route_sizes(device, random, options, tokens, experts, top_k):
    case = {"logits": normal(random, "float32", tokens, experts), "top_k": top_k, **options}
    dy = normal(random, "float32", tokens, top_k)
    assert_gradients_match_reference("route", "float32", dy, case)


def test_route_takes_leading_axes_and_logits_far_from_zero(device, random):
    logits = normal(random, "float32", 18, 12) + np.float32([[-200], [200]] * 9)
    dy = normal(random, "float32", 18, 3)
    found = backward(
        ops.route, dy.reshape(2, 9, 3), {"logits": logits.reshape(2, 9, 12), "top_k": 3}
    )
    expected = reference_gradients.route(dy, logits, 3)["logits"].reshape(2, 9, 12)
    assert_gradients_close(found, {"logits": expected}, "float32")


@each_dtype
@pytest.mark.parametrize("tokens", [0, 111])
def test_top_k_gating(device, random, dtype, tokens):
    mask = random.random(tokens) < 0.8
    case = {"logits": normal(random, dtype, tokens, 20), "top_k": 3, "mask": mask}
    dy = normal(random, "float32", tokens, 3)
    found = assert_gradients_match_reference("top_k_gating", dtype, dy, case)
    assert not found["logits"][~mask].any()


def test_integer_results_take_no_gradient(device, random):
    given, _ = upload({"logits": normal(random, "float32", 2, 5, 4)})
    flat, _ = upload({"logits": normal(random, "float32", 5, 4)})
    for results, stopped in (
        (ops.route(given["logits"], 2), [False, True]),
        (ops.expert_choice_route(given["logits"], 2), [False, True]),
        (ops.top_k_gating(flat["logits"], 2), [True, False, True, True]),
    ):
        assert [each.stop_gradient for each in results] == stopped
