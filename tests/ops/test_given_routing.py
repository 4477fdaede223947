"""Routing whose experts are given, the score √softplus, and the weight on the expert's input."""

import numpy as np
import paddle
import pytest
from support import (
    assert_matches_reference,
    assert_rows_close,
    assert_same_bits,
    call,
    each_dtype,
    each_route,
    experts_case,
    normal,
    random_layer,
)
from support.backward import (
    EVERYTHING,
    MATHS,
    assert_gradients_close,
    assert_gradients_match_reference,
    backward,
    each_tracer,
)
from support.catalogue import like
from support.launches import DECODE, GEMM, router_kernel, takes
from support.losses import WEIGHTS, central_differences, loss_and_gradient, skewed_case
from support.quantized import FORMATS, assert_fp8_close, check_experts, round_trip

from paddle_moe import MoELayer, ops, reference, reference_gradients
from paddle_moe._dtypes import to_numpy

each_scoring = pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])
SIZES = 72, 40, 12, 3


def test_sqrt_softplus_by_hand(device):
    logits = np.log(np.expm1(np.array([[1, 9, 4, 0.25]]))).astype(np.float32)
    weights, ids = call(ops.route, logits, 3, "sqrt_softplus", scale=2.0)
    assert ids.tolist() == [[1, 2, 0]]
    np.testing.assert_allclose(weights, [[6, 4, 2]], rtol=1e-6)


@pytest.mark.parametrize("renormalize", [False, True])
def test_sqrt_softplus_with_a_bias_and_far_logits(device, random, renormalize):
    case = {
        "logits": normal(random, "float32", 50, 37, scale=4),
        "top_k": 6,
        "scoring": "sqrt_softplus",
        "renormalize": renormalize,
    }
    case["logits"][:2] += np.array([[200], [-30]], np.float32)
    case["logits"][2, :35] = -200
    for bias in (None, normal(random, "float32", 37)):
        actual, expected = (
            call(f, **case, selection_bias=bias)
            if f is ops.route
            else f(**case, selection_bias=bias)
            for f in (ops.route, reference.route)
        )
        assert_same_bits(actual[1], expected[1])
        assert_rows_close(actual[0], expected[0])
    assert_gradients_match_reference("route", "float32", normal(random, "float32", 50, 6), case)


def test_the_losses_take_sqrt_softplus(device, random):
    logits, ids, mask = skewed_case(random, "float32", (3, 11, 5), 2)
    logits[0, 0] -= 150
    options = WEIGHTS | {"scoring": "sqrt_softplus", "z": 0.0}
    loss, gradient = loss_and_gradient(logits, ids, mask, **options)

    def expected(logits):
        return reference.router_loss(logits, ids, mask=mask, **options)

    np.testing.assert_allclose(loss, expected(logits), 1e-5)
    assert_rows_close(gradient, central_differences(expected, logits))


@each_scoring
@pytest.mark.parametrize("renormalize", [False, True])
def test_the_reference_gradient_of_given_ids(random, scoring, renormalize):
    logits, dy = random.standard_normal((9, 5)), random.standard_normal((9, 3))
    options = {
        "top_k": 3,
        "scoring": scoring,
        "renormalize": renormalize,
        "scale": 1.5,
        "expert_ids": random.integers(-1, 6, (9, 3)),
    }
    numeric = central_differences(lambda v: np.sum(reference.route(v, **options)[0] * dy), logits)
    np.testing.assert_allclose(
        reference_gradients.route(dy, logits, **options)["logits"], numeric, atol=1e-6
    )


@each_scoring
@pytest.mark.parametrize(
    ("renormalize", "top_k", "dtype"), [(False, 3, np.int64), (True, 40, np.int32)]
)
def test_given_ids_may_repeat_or_name_no_expert(device, random, scoring, renormalize, top_k, dtype):
    ids = random.integers(-2, 44, (33, top_k)).astype(dtype)
    ids[0], ids[1], ids[2, 0] = 7, -1, np.iinfo(dtype).max
    case = {
        "logits": normal(random, "float32", 33, 41),
        "top_k": top_k,
        "scoring": scoring,
        "renormalize": renormalize,
    }
    case |= {"scale": 2.5, "mask": random.random(33) < 0.9, "expert_ids": ids}
    (weights, kept), expected = call(ops.route, **case), reference.route(**case)
    assert_same_bits(kept, expected[1])
    assert_rows_close(weights, expected[0])
    assert_gradients_match_reference("route", "float32", like(random, weights), case)


def steps(state, x, ids=None, top_k=3, format=None, mixture=reference.fused_experts, **options):
    """The layer's result, by the reference."""
    routing = {name: options[name] for name in MATHS if name in options and name != "activation"}
    logits = reference.router_gemm(x, state["router.weight"], bias=state.get("router.bias"))
    weights, ids = reference.route(logits, top_k, expert_ids=ids, **routing)

    def matrices(block):
        w_in, w_out = state[f"{block}.w_in"], state[f"{block}.w_out"]
        return (
            (round_trip(w_in, format, True), round_trip(w_out, format)) if format else (w_in, w_out)
        )

    biases = state.get("experts.b_in"), state.get("experts.b_out")
    y = mixture(
        x,
        ids,
        weights,
        *matrices("experts"),
        *biases,
        weight_on_input=options.get("weight_on_input", False),
    )
    gate = state.get("shared_expert.gate")
    shares = (
        np.ones((len(x), 1)) if gate is None else 1 / (1 + np.exp(-reference.router_gemm(x, gate)))
    )
    return y + mixture(
        x, np.zeros((len(x), 1), int), shares, *(w[None] for w in matrices("shared_expert"))
    )


@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("tokens", [5, 300])
def test_a_layer_replays_its_own_routing_to_the_bit(device, random, format, tokens):
    layer, _ = random_layer(random, SIZES, dtype="bfloat16", **EVERYTHING)
    layer, x = layer.quantize(format) if format else layer, normal(random, "bfloat16", tokens, 72)
    for grad_enabled in (False, True):
        with paddle.set_grad_enabled(grad_enabled):
            y, _, ids = call(layer, x, return_routing=True)
            assert_same_bits(call(layer, x, expert_ids=ids), y)


@each_route
@pytest.mark.parametrize("tokens", [5, 300])
def test_a_layer_follows_other_ids_and_counts_them(device, random, composed, tokens):
    layer, state = random_layer(random, SIZES, composed, dtype="bfloat16", **EVERYTHING)
    x, ids = normal(random, "bfloat16", tokens, 72), random.integers(-1, 12, (tokens, 3))
    with paddle.no_grad():
        y, _, used = call(layer, x[None], return_routing=True, expert_ids=ids[None])
    assert_rows_close(y[0], steps(state, x, ids, **EVERYTHING))
    assert used[0].tolist() == ids.tolist()
    assert_same_bits(to_numpy(layer.router.expert_load), reference.count_load(ids, 12))


@each_dtype
@pytest.mark.parametrize("weight_on_input", [False, True])
def test_a_layers_gradients_with_given_ids(device, random, dtype, weight_on_input):
    options = {"weight_on_input": weight_on_input, "scoring": "sqrt_softplus"}
    layer, state = random_layer(random, SIZES, dtype=dtype, **EVERYTHING | options)
    arguments = {
        "x": normal(random, dtype, 200, 72),
        "expert_ids": random.integers(-1, 12, (200, 3)),
    }
    dy = like(random, arguments["x"])
    expected = reference_gradients.moe_layer(
        dy, **arguments, state=state, top_k=3, **MATHS | options
    )
    assert_gradients_close(backward(layer, dy, arguments), expected, dtype)


@each_tracer
def test_given_ids_are_traced_with_their_gradients(random, to_static):
    paddle.set_device("cpu")
    layer, state = random_layer(random, SIZES, weight_on_input=True, **EVERYTHING)
    arguments = {
        "x": normal(random, "float32", 40, 72),
        "expert_ids": random.integers(0, 12, (40, 3)),
    }
    dy = like(random, arguments["x"])
    expected = reference_gradients.moe_layer(
        dy, **arguments, state=state, top_k=3, weight_on_input=True, **MATHS
    )
    traced = to_static(layer.forward)
    assert_gradients_close(backward(traced, dy, arguments, layer=layer), expected, "float32")


@each_route
@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        (np.zeros((4, 2), int), ValueError, r"K = top_k = 3, got \[4, 2\]"),
        (np.zeros((5, 3), int), ValueError, "expert_ids must have shape .* with T = 4"),
        (np.zeros((4, 3), np.float32), ValueError, "expert_ids must be int32 or int64"),
        ([[0, 1, 2]] * 4, TypeError, "expert_ids must be a paddle.Tensor, got list"),
    ],
)
def test_bad_ids(random, composed, ids, error, message):
    layer, _ = random_layer(random, SIZES, composed)
    with pytest.raises(error, match=message):
        call(layer, normal(random, "float32", 4, 72), expert_ids=ids)


def test_a_hashed_layer_keeps_its_table_and_never_chooses():
    paddle.set_device("cpu")
    layer = MoELayer(*SIZES, hash_vocab_size=9).to(dtype="bfloat16")
    table, x = layer.state_dict()["router.hash_table"], paddle.ones([4, 72], "bfloat16")
    assert (table.shape, table.dtype) == ([9, 3], paddle.int64)
    assert layer(x, expert_ids=layer.router.hash_table[paddle.to_tensor([0, 8, 3, 3])]).shape == [
        4,
        72,
    ]
    with pytest.raises(ValueError, match=r"pass expert_ids=layer.router.hash_table\[input_ids\]"):
        layer(x)


def test_the_weight_on_the_input_by_hand(device):
    x, ones = np.full((1, 8), 3, np.float32), np.tile(np.eye(8, dtype=np.float32), (2, 1, 1))
    case = x, np.array([[0, 1]]), np.array([[0.5, 2]], np.float32), ones, ones
    y = call(ops.fused_experts, *case, activation="relu2", weight_on_input=True)
    np.testing.assert_allclose(y, 1.5**2 + 6**2, rtol=1e-6)


@pytest.mark.parametrize("format", [None, *FORMATS])
@pytest.mark.parametrize(("tokens", "top_k"), [(7, 1), (7, 2), (300, 1), (0, 1)])
def test_the_weight_on_the_input_in_every_format(device, random, format, tokens, top_k):
    case = experts_case(random, "bfloat16", tokens, 136, 72, 3, top_k, bias=True)
    case |= {
        "weight_on_input": True,
        "weights": random.uniform(0.3, 1.5, (tokens, top_k)).astype(np.float32),
    }
    case["expert_ids"][1:2] = -1
    with takes(device if tokens else "cpu", DECODE if (tokens, top_k) == (7, 1) else GEMM):
        check_experts(device, format, case) if format else assert_matches_reference(
            "fused_experts", **case
        )


@each_dtype
@pytest.mark.parametrize(
    ("frozen", "recompute"), [((), False), (("x", "w_out"), True), (("weights",), False)]
)
def test_gradients_with_the_weight_on_the_input(device, random, dtype, frozen, recompute):
    case = experts_case(random, dtype, 200, 136, 72, 4, 2, bias=True)
    case |= {"weight_on_input": True, "capacity_factor": 1.0}
    dy = like(random, case["x"])
    expected = reference_gradients.fused_experts(dy, **case)
    actual = backward(ops.fused_experts, dy, case | {"recompute": recompute}, frozen)
    assert_gradients_close(actual, {n: g for n, g in expected.items() if n not in frozen}, dtype)


def test_the_reference_gradient_of_a_weight_on_the_input(random):
    case = experts_case(random, "float32", 5, 6, 4, 3, 2, bias=True) | {"weight_on_input": True}
    dy = random.standard_normal((5, 6))
    expected = reference_gradients.fused_experts(dy, **case)
    for name in ("x", "weights", "w_in", "b_out"):
        numeric = central_differences(
            lambda v, name=name: np.sum(reference.fused_experts(**case | {name: v}) * dy),
            case[name],
        )
        np.testing.assert_allclose(expected[name], numeric, atol=1e-6)


@pytest.mark.parametrize("format", [None, "fp8", "int4"])
@pytest.mark.parametrize("tokens", [20, 300])
def test_the_shared_expert_gets_x_without_the_weight(device, random, format, tokens):
    options = {"scoring": "sigmoid", "weight_on_input": True, "shared_intermediate_size": 80}
    layer, state = random_layer(random, (136, 72, 4, 1), dtype="bfloat16", **options)
    x = normal(random, "bfloat16", tokens, 136)
    served = layer.quantize(format) if format else layer
    with paddle.no_grad(), takes(device, router_kernel(tokens), DECODE if tokens < 128 else GEMM):
        y, _, ids = call(served, x, return_routing=True)
    expected = steps(state, x, ids, 1, format, **options)
    if format == "fp8":
        assert_fp8_close(
            device,
            y,
            steps(state, x, ids, 1, format, reference.fp8_fused_experts, **options),
            expected,
        )
    else:
        assert_rows_close(y, expected)
