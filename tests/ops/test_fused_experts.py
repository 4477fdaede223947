import numpy as np
import paddle
import pytest
from support import (
    ACTIVATIONS,
    assert_matches_reference,
    assert_same_bits,
    call,
    each_dtype,
    experts_case,
    multiplying_experts,
    normal,
)

from paddle_moe import ops


def test_spare_memory_is_poisoned(device):
    assert np.isnan(paddle.empty([19, 111], "float32").numpy()).all()


@each_dtype
@pytest.mark.parametrize(
    "sizes",  # T, H, I, E, K
    [
        (1, 8, 8, 1, 1),
        (19, 111, 19, 5, 2),
        (111, 200, 72, 7, 3),
        (989, 264, 136, 6, 4),
        (70, 40, 13, 3, 3),
        (1300, 16, 24, 4096, 2),
        (37, 24, 16, 130, 128),
    ],
    ids=str,
)
def test_sizes(device, random, dtype, sizes):
    assert_matches_reference("fused_experts", **experts_case(random, dtype, *sizes))


@each_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_and_biases(device, random, dtype, activation):
    case = experts_case(random, dtype, 111, 72, 264, 4, 2, activation, bias=True)
    assert_matches_reference("fused_experts", **case)


def test_more_tiles_than_the_gpu_has_blocks(device, random):
    assert_matches_reference(
        "fused_experts", **experts_case(random, "bfloat16", 4000, 520, 328, 24, 6)
    )


def test_int64_ids_and_half_precision_weights(device, random):
    case = experts_case(random, "float16", 19, 32, 16, 4, 2)
    case["expert_ids"] = case["expert_ids"].astype(np.int64)
    case["weights"] = case["weights"].astype(np.float16)
    assert_matches_reference("fused_experts", **case)


def test_every_choice_of_every_token_on_one_expert(device, random):
    case = experts_case(random, "bfloat16", 1900, 64, 32, 4, 2)
    case["expert_ids"][:] = 2
    case["w_in"][[0, 1, 3]] = case["w_out"][[0, 1, 3]] = np.nan
    assert_matches_reference("fused_experts", **case)


@each_dtype
@pytest.mark.parametrize("activation", ["swiglu", "clamped_swiglu", "relu"])
def test_nan_stays_in_its_token(device, random, dtype, activation):
    case = experts_case(random, dtype, 111, 72, 40, 3, 2, activation)
    clean = call(ops.fused_experts, **case)
    case["x"][50, 3] = np.nan
    y = call(ops.fused_experts, **case)
    assert np.isnan(y[50].astype(np.float32)).all()
    assert_same_bits(np.delete(y, 50, axis=0), np.delete(clean, 50, axis=0))


@each_dtype
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("tokens", "hidden", "inner"), [(19, 111, 13), (401, 136, 72), (0, 8, 8)])
def test_shared_expert(device, random, dtype, gated, tokens, hidden, inner):
    case = experts_case(random, dtype, tokens, hidden, inner, 1, 1)
    options = {
        "gate": normal(random, dtype, 1, hidden, scale=hidden**-0.5),
        "add_to": normal(random, dtype, tokens, hidden),
    }
    matrices = case["w_in"][0], case["w_out"][0]
    assert_matches_reference("shared_expert", case["x"], *matrices, **(options if gated else {}))


def test_fault_more_pairs_than_a_grid_axis_holds(device):
    case = multiplying_experts(np.tile(np.arange(8), (8192, 1)), experts=8)
    assert (call(ops.fused_experts, **case) == 18).all()


@pytest.mark.parametrize("experts", [1, 3, 20, 160, 512])
@pytest.mark.parametrize("most_choices", [1, 10])
def test_fault_any_number_of_experts(device, random, experts, most_choices):
    case = experts_case(random, "bfloat16", 333, 32, 24, experts, min(experts, most_choices))
    assert_matches_reference("fused_experts", **case)


def test_fault_zero_tokens(device, random):
    case = experts_case(random, "bfloat16", 0, 64, 32, 4, 2)
    assert call(ops.fused_experts, **case).shape == (0, 64)


@pytest.mark.parametrize("none", [-1, 4, 2**30, 2**32 + 1, -(2**40)])
def test_fault_id_out_of_range_means_no_expert(device, none):
    case = multiplying_experts([[1, none], [none, none]], experts=4)
    case["weights"][case["expert_ids"] == none] = np.nan
    assert call(ops.fused_experts, **case).tolist() == [[1] * 64, [0] * 64]


def test_fault_same_bits_on_every_run(device, random):
    case = experts_case(random, "bfloat16", 4096, 64, 32, 64, 8)
    first = call(ops.fused_experts, **case)
    for _ in range(49):
        assert_same_bits(call(ops.fused_experts, **case), first)
