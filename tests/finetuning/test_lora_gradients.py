"""Outputs and gradients with adapters, against the reference."""

import numpy as np
import paddle
import pytest
from support import ACTIVATIONS, call, each_dtype, each_half_dtype
from support.backward import (
    ADAPTERS,
    EVERYTHING,
    assert_same_gradients,
    experts_step,
    ragged_step,
)
from support.finetuning import (
    BASE,
    adapted,
    check_layer_step,
    check_step,
    experts_gradients,
    layer_case,
    unfreeze,
    with_adapters,
)
from support.launches import (
    GEMM,
    LORA_STEP,
    LOW_RANK_GEMM,
    PORTABLE_STEP,
    WEIGHT_GRADIENT,
    router_kernel,
    takes,
)

from paddle_moe import ops

SIZES = 111, 72, 40, 6, 2  # T, H, I, E, K
LAYER = 72, 40, 16, 3
each_base = pytest.mark.parametrize("frozen", [BASE, ()], ids=["frozen", "unfrozen"])


def step(random, dtype="bfloat16", sizes=SIZES, ranks=(16, 16), **options):
    dy, case = experts_step(random, dtype, *sizes, **options)
    return dy, adapted(random, case, ranks)


@each_dtype
@pytest.mark.parametrize(
    "ranks", [(4, 4), (8, 8), (16, 16), (72, 72), (16, None), (None, 16), (8, 24), (3, 16)], ids=str
)
def test_ranks(device, random, dtype, ranks):
    check_step(*step(random, dtype, ranks=ranks))


@pytest.mark.parametrize("activation", [each for each in ACTIVATIONS if each != "relu"], ids=str)
def test_smooth_and_limited_activations(device, random, activation):
    """Rounding a pre-activation across a kink would switch its gradient, so limits get float32."""
    dtype = "float32" if hasattr(activation, "limit") else "bfloat16"
    check_step(*step(random, dtype, activation=activation, bias=True))


@each_dtype
@each_base
@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
def test_biases_and_a_base_that_trains_too(device, random, dtype, frozen, activation):
    check_step(*step(random, dtype, activation=activation, bias=True), frozen)


@each_dtype
@each_base
@pytest.mark.parametrize(
    "option", [{"weight_on_input": True}, {"capacity_factor": 0.7}], ids=lambda each: min(each)
)
def test_options(device, random, dtype, frozen, option):
    dy, case = step(random, dtype, bias=True)
    check_step(dy, case | option, frozen)


@each_dtype
@pytest.mark.parametrize("ranks", [(16, 16), (16, None), (None, 16)], ids=str)
@pytest.mark.parametrize("weight_on_input", [False, True])
def test_recompute(device, random, dtype, ranks, weight_on_input):
    dy, case = step(random, dtype, ranks=ranks, bias=True)
    case["weight_on_input"] = weight_on_input
    found = check_step(dy, case, (), recompute=True)
    assert_same_gradients(found, experts_gradients(dy, case, ()))


@pytest.mark.parametrize(
    ("dtype", "hidden", "inner", "rank"),
    [
        ("bfloat16", 200, 136, 16),
        ("bfloat16", 200, 136, 72),
        ("bfloat16", 520, 328, 8),
        ("bfloat16", 8, 8, 8),
        ("bfloat16", 67, 35, 16),
        ("float16", 200, 136, 16),
        ("float32", 200, 136, 4),
    ],
    ids=str,
)
def test_ragged_and_empty_experts_and_dropped_ids(device, random, dtype, hidden, inner, rank):
    dy, case = ragged_step(random, dtype, hidden, inner, bias=True)
    found = check_step(dy, adapted(random, case, (rank, rank)))
    assert not any(found[name][2].any() for name in ADAPTERS)  # That expert has no rows.


@pytest.mark.parametrize(
    "sizes", [(1, 64, 32, 8, 2), (16, 136, 72, 8, 2), (70, 16, 8, 160, 10)], ids=str
)
def test_few_rows_an_expert(device, random, sizes):
    check_step(*step(random, sizes=sizes))


@each_dtype
@each_base
@pytest.mark.parametrize("tokens", [0, 5], ids=["no tokens", "all dropped"])
def test_no_work_gives_zero_gradients(device, random, dtype, frozen, tokens):
    dy, case = step(random, dtype, (tokens, 64, 32, 3, 2), bias=True)
    case["expert_ids"][:] = -1
    assert not any(gradient.any() for gradient in check_step(dy, case, frozen).values())


def test_freezing_an_input_changes_no_other_gradient(device, random):
    dy, case = step(random, bias=True)
    everything = experts_gradients(dy, case, ())
    names = set(everything)
    alone = [{name} for name in sorted(names)]
    for frozen in [*alone, *(names - each for each in alone), {"x", "weights", *BASE}]:
        found = experts_gradients(dy, case, frozen)
        assert_same_gradients(found, {name: everything[name] for name in names - frozen})


@each_half_dtype
def test_a_nan_token_reaches_only_its_own_experts_adapters(device, random, dtype):
    dy, case = step(random, dtype, (291, 72, 40, 5, 1))
    ids = random.permutation(np.repeat(np.arange(5), [17, 65, 1, 193, 15]))
    case["expert_ids"] = ids[:, None]
    clean = experts_gradients(dy, case)
    sick = np.isin(ids, [1, 3])
    case["x"][sick] = dy[sick] = np.nan
    found = experts_gradients(dy, case)

    def spared(gradients):
        return {"x": gradients["x"][~sick]} | {name: gradients[name][::2] for name in ADAPTERS}

    assert np.isnan(found["lora_in_b"][1].astype(np.float32)).all()
    assert_same_gradients(spared(found), spared(clean))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "rank", "frozen", "recompute"),
    [
        ("bfloat16", 16, BASE, False),
        ("bfloat16", 72, (), False),
        ("bfloat16", 8, BASE, True),
        ("float16", 16, BASE, False),
    ],
    ids=["plain", "unfrozen", "recompute", "float16"],
)
@pytest.mark.parametrize(
    "sizes",
    [(5203, 264, 136, 3, 2), (901, 1024, 1024, 4, 2), (350, 200, 4096, 3, 2)],
    ids=["row tiles", "clusters", "sorted rows"],
)
def test_many_rows(device, random, sizes, dtype, rank, frozen, recompute):
    dy, case = step(random, dtype, sizes, (rank, rank), bias=True)
    case["expert_ids"][::7, 1] = -1
    found = check_step(dy, case, frozen, recompute=recompute)
    for _ in range(3):
        assert_same_gradients(experts_gradients(dy, case, frozen, recompute=recompute), found)


@pytest.mark.gpu
@each_half_dtype
@each_base
@pytest.mark.parametrize("rank", [8, 16, 72])
def test_a_step_takes_tuned_kernels_and_none_for_a_frozen_base(device, random, dtype, frozen, rank):
    dy, case = step(random, dtype, ranks=(rank, rank))
    with takes(device, *LORA_STEP, *([] if frozen else [WEIGHT_GRADIENT]), elsewhere=PORTABLE_STEP):
        experts_gradients(dy, case, frozen)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 128, 270])
def test_inference_takes_the_grouped_gemm(device, random, tokens):
    _, case = step(random, sizes=(tokens, *SIZES[1:]))
    with takes(device, GEMM, LOW_RANK_GEMM), paddle.no_grad():
        call(with_adapters(ops.fused_experts), **case)


@each_dtype
@pytest.mark.parametrize("rank", [4, 16])
@pytest.mark.parametrize(
    "options",
    [{}, {"activation": "gelu", "shared_intermediate_size": 24}, EVERYTHING],
    ids=["plain", "shared", "all"],
)
def test_layer(device, random, dtype, options, rank):
    found = check_layer_step(random, layer_case(random, LAYER, dtype, options, rank=rank), 211)
    assert {name for name in found if name.startswith("experts.")} == {
        f"experts.{name}" for name in ADAPTERS
    }
    assert "router.weight" in found


@pytest.mark.parametrize("tokens", [0, 5, 211])
@pytest.mark.parametrize(
    "option",
    [{}, {"recompute": True}, {"weight_on_input": True}, {"capacity_factor": 0.7}],
    ids=lambda each: min(each, default="plain"),
)
def test_layer_whose_base_trains_too(device, random, option, tokens):
    case = layer_case(random, LAYER, "bfloat16", EVERYTHING | option, rank=8)
    unfreeze(case.layer)
    assert "experts.w_in" in check_layer_step(random, case, tokens)


def test_layer_that_calls_its_sublayers(random):
    """In float32 on the CPU, where Paddle can add the sublayers' gradients of x."""
    case = layer_case(random, LAYER, "float32", EVERYTHING, rank=8, composed=True)
    check_layer_step(random, case, 211)


@pytest.mark.gpu
@pytest.mark.parametrize("shared", [0, 1024])
def test_layer_in_clusters(device, random, shared):
    options = {"shared_intermediate_size": shared}
    case = layer_case(random, (1024, 1024, 8, 2), "bfloat16", options, rank=16)
    for_the_rest = router_kernel(1100), WEIGHT_GRADIENT  # The router trains too.
    with takes(device, *LORA_STEP, *for_the_rest, elsewhere=PORTABLE_STEP):
        check_layer_step(random, case, 1100)
