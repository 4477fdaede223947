"""The gradients of `fused_experts`, `shared_expert` and expert choice."""

import numpy as np
import pytest
from support import (
    ACTIVATIONS,
    assert_matches_reference,
    each_dtype,
    multiplying_experts,
    normal,
)
from support.backward import (
    assert_gradients_close,
    assert_gradients_match_reference,
    assert_same_gradients,
    backward,
    choice_step,
    experts_step,
    ragged_step,
    shared_step,
)

from paddle_moe import ops, reference, reference_gradients

PARAMETERS = "w_in", "w_out", "b_in", "b_out"


def check(dtype, dy, case):
    return assert_gradients_match_reference("fused_experts", dtype, dy, case)


@each_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(device, random, dtype, activation):
    check(dtype, *experts_step(random, dtype, 111, 72, 40, 6, 2, activation=activation, bias=True))


@each_dtype
def test_clamped_features_pass_no_gradient(device, random, dtype):
    dy, case = experts_step(random, dtype, 111, 72, 40, 3, 2, "clamped_swiglu", bias=True)
    clamped = [3, 45, 50]  # a gate from above, then ups from above and below
    case["b_in"][:, clamped] = [15, 15, -15]
    found = check(dtype, dy, case)
    assert not found["w_in"][:, :, clamped].any() and not found["b_in"][:, clamped].any()


@each_dtype
@pytest.mark.parametrize(
    "sizes",
    [(1, 64, 32, 8, 2), (19, 37, 19, 5, 3), (111, 129, 67, 3, 1), (70, 16, 8, 160, 10)],
    ids=str,
)
def test_awkward_sizes(device, random, dtype, sizes):
    check(dtype, *experts_step(random, dtype, *sizes))


@pytest.mark.parametrize(
    ("dtype", "hidden", "inner", "options"),
    [
        ("bfloat16", 200, 136, {}),
        ("bfloat16", 200, 136, {"activation": "silu", "bias": True}),
        ("bfloat16", 520, 328, {"bias": True}),
        ("bfloat16", 256, 128, {}),
        ("bfloat16", 8, 8, {}),
        ("bfloat16", 67, 35, {"bias": True}),
        ("float16", 200, 136, {"bias": True}),
        ("float16", 520, 328, {"activation": None}),
        ("float32", 200, 136, {"bias": True}),
    ],
    ids=str,
)
def test_ragged_experts_and_dropped_ids(device, random, dtype, hidden, inner, options):
    dy, case = ragged_step(random, dtype, hidden, inner, **options)
    found = check(dtype, dy, case)
    assert not found["weights"][np.isin(case["expert_ids"], [-1, len(case["w_in"])])].any()


@pytest.mark.parametrize("bias", ["b_in", "b_out"])
def test_one_bias_alone(device, random, bias):
    dy, case = experts_step(random, "bfloat16", 111, 72, 40, 6, 2, bias=True)
    check("bfloat16", dy, {**case, "b_in": None, "b_out": None, bias: case[bias]})


@pytest.mark.parametrize("options", [{}, {"recompute": True}], ids=str)
@pytest.mark.parametrize("factor", [None, 0.7])
def test_experts_so_wide_that_rows_are_sorted_first(device, random, factor, options):
    dy, case = experts_step(random, "bfloat16", 350, 200, 4104, 3, 2, bias=True)
    case["expert_ids"][::7, 1] = -1
    case["capacity_factor"] = factor
    assert_matches_reference("fused_experts", **case)
    assert_gradients_match_reference("fused_experts", "bfloat16", dy, case, **options)


def test_leading_axes_wide_ids_and_half_weights(device, random):
    dy, case = experts_step(random, "bfloat16", 111, 72, 40, 6, 2)
    case["weights"] = case["weights"].astype(dy.dtype)
    case["expert_ids"] = case["expert_ids"].astype(np.int64)
    flat = check("bfloat16", dy, case)
    batched = {name: case[name].reshape(3, 37, -1) for name in ("x", "expert_ids", "weights")}
    found = backward(ops.fused_experts, dy.reshape(3, 37, -1), case | batched)
    assert_same_gradients({name: found[name].reshape(flat[name].shape) for name in found}, flat)


def test_a_zero_weight_still_gets_its_gradient(device, random):
    dy, case = experts_step(random, "bfloat16", 111, 72, 40, 6, 2, bias=True)
    case["weights"][::3, 1] = 0
    assert check("bfloat16", dy, case)["weights"][::3, 1].all()


@each_dtype
@pytest.mark.parametrize("factor", [0.5, 1.1, 100.0])
def test_capacity_factor(device, random, dtype, factor):
    dy, case = experts_step(random, dtype, 150, 72, 40, 6, 2, bias=True)
    kept = reference.within_capacity(case["expert_ids"], 6, factor)
    assert (kept < 0).any() == (factor < 100)
    assert_matches_reference("fused_experts", **case, capacity_factor=factor)
    found = check(dtype, dy, {**case, "capacity_factor": factor})
    assert not found["weights"][kept < 0].any()


@each_dtype
@pytest.mark.parametrize("poisoned", ["x", "dy"])
def test_a_nan_token_reaches_only_its_own_expert(device, random, dtype, poisoned):
    dy, case = experts_step(random, dtype, 300, 72, 40, 5, 1, bias=True)
    ids = random.permutation(np.repeat([0, 1, 2, 3, 4, -1], [17, 65, 1, 193, 15, 9]))
    case["expert_ids"] = ids[:, None]
    clean = backward(ops.fused_experts, dy, case)
    # The rows on either side of expert 2, token 0, which padding might read, and dropped tokens.
    sick = np.isin(ids, [1, 3, -1, ids[0]])
    healthy = np.setdiff1d(np.arange(5), ids[sick])
    (dy if poisoned == "dy" else case["x"])[sick] = np.nan
    found = backward(ops.fused_experts, dy, case)
    assert np.isnan(found["w_out"][1].astype(np.float32)).all() and len(healthy) >= 2

    def spared(gradients):
        by_token = {name: gradients[name][~sick | (ids < 0)] for name in ("x", "weights")}
        return by_token | {name: gradients[name][healthy] for name in PARAMETERS}

    assert_same_gradients(spared(found), spared(clean))


@each_dtype
@pytest.mark.parametrize("tokens", [0, 5], ids=["no tokens", "all dropped"])
def test_fault_no_work_gives_zero_gradients(device, random, dtype, tokens):
    dy, case = experts_step(random, dtype, tokens, 64, 32, 3, 2, bias=True)
    case["expert_ids"][:] = -1
    assert not any(gradient.any() for gradient in check(dtype, dy, case).values())


@pytest.mark.parametrize("dropped", [-1, 2, 2**30])
def test_fault_a_dropped_id_reaches_no_experts_gradient(device, dropped):
    case = multiplying_experts([[0, dropped], [dropped, dropped]], experts=2)
    found = backward(ops.fused_experts, np.ones_like(case["x"]), case)
    assert found["weights"].tolist() == [[64, 0], [0, 0]]
    for name in ("x", "w_in", "w_out"):
        assert (found[name][0] == 0.5).all() and not found[name][1].any()


@each_dtype
@pytest.mark.parametrize("extras", [(), ("gate",), ("add_to",), ("gate", "add_to")], ids=str)
def test_shared_expert(device, random, dtype, extras):
    step = shared_step(random, dtype, 211, 72, 40, extras)
    assert_gradients_match_reference("shared_expert", dtype, *step)


@pytest.mark.parametrize(
    ("sizes", "activation"),
    [((0, 64, 32), "swiglu"), ((19, 37, 19), "gelu"), ((1100, 200, 136), "swiglu")],
    ids=str,
)
def test_shared_expert_sizes(device, random, sizes, activation):
    step = shared_step(random, "bfloat16", *sizes, activation=activation)
    assert_gradients_match_reference("shared_expert", "bfloat16", *step)


@each_dtype
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize(
    "limit", [{}, {"capacity": 0}, {"capacity": 40}, {"capacity_factor": 1.5}], ids=str
)
def test_expert_choice(device, random, dtype, residual, limit):
    dy, case = choice_step(random, dtype, (3, 37), 72, 40, 5, bias=residual)
    mask = np.arange(37) < np.array([[37], [30], [1]])
    case |= {"residual": residual, "mask": mask, **limit}
    found = assert_gradients_match_reference("expert_choice", dtype, dy, case)
    assert not found["gate"][~mask].any()
    assert (found["x"][~mask] == (dy[~mask] if residual else 0)).all()


@pytest.mark.parametrize(
    ("batch", "hidden", "inner", "experts"),
    [((0, 16), 64, 32, 4), ((2, 0), 64, 32, 4), ((2, 33), 37, 19, 130), ((4, 200), 200, 136, 4)],
    ids=str,
)
def test_expert_choice_sizes(device, random, batch, hidden, inner, experts):
    dy, case = choice_step(random, "bfloat16", batch, hidden, inner, experts, bias=True)
    case |= {"gate": case["gate"].astype(np.float32), "capacity_factor": 1.3}
    assert_gradients_match_reference("expert_choice", "bfloat16", dy, case)


@each_dtype
@pytest.mark.parametrize("act_type", ["gelu", "relu"])
def test_moe(device, random, dtype, act_type):
    dy, case = choice_step(random, dtype, (2, 128), 72, 40, 4, activation=act_type, bias=True)

    def moe(x, gate, w_in, b_in, w_out, b_out, activation):
        return ops.moe(x, gate, w_in, b_in, w_out, b_out, activation)

    expected = reference_gradients.expert_choice(dy, **case, residual=True)
    assert_gradients_close(backward(moe, dy, case), expected, dtype)


@each_dtype
@pytest.mark.parametrize("capacity", [0, 3, 40])
def test_expert_choice_route(device, random, dtype, capacity):
    mask = np.arange(37) < np.array([[37], [30], [1]])
    case = {"gate": normal(random, dtype, 3, 37, 35), "capacity": capacity, "mask": mask}
    dy = normal(random, "float32", 3, 35, capacity)
    found = assert_gradients_match_reference("expert_choice_route", dtype, dy, case)
    assert not found["gate"][~mask].any()
