"""Gradients through quantised experts: those of x, the routing, the biases and the adapters."""

import paddle
import pytest
from support import assert_same_bits, call, each_dtype
from support.backward import (
    ADAPTERS,
    EVERYTHING,
    assert_gradients_close,
    backward,
    experts_step,
    ragged_step,
    shared_step,
    upload,
)
from support.finetuning import (
    adapted,
    check_layer_step,
    check_step,
    each_rank,
    expected_gradients,
    experts_gradients,
    layer_case,
)
from support.launches import (
    BACKWARD_GEMM,
    GEMM,
    LORA_STEP,
    PORTABLE_STEP,
    takes,
)
from support.quantized import ALL_FORMATS, each_format, quantized_cases, token_dtype, weight_dtype

from paddle_moe import ops, reference_gradients
from paddle_moe._dtypes import to_numpy

SIZES = 111, 136, 40, 6, 2  # T, H, I, E, K
LAYER = 136, 40, 16, 3
MATRICES = "w_in", "w_out"
every_format = pytest.mark.parametrize("format", ALL_FORMATS)


def check(random, format, rank, dy, case, **options):
    """FP8's gradients are those of its dequantised weights too: no activation is rounded."""
    if rank:
        quantized, exact = quantized_cases(adapted(random, case, (rank, rank)), format)
        return check_step(dy, quantized, MATRICES, exact, **options)
    quantized, exact = quantized_cases(case, format)
    found = experts_gradients(dy, quantized, MATRICES, **options)
    assert_gradients_close(found, expected_gradients(dy, exact, MATRICES), dy.dtype.name)
    return found


@every_format
@each_rank
def test_every_format(device, random, format, rank):
    found = check(random, format, rank, *experts_step(random, "bfloat16", *SIZES, bias=True))
    assert set(found) == {"x", "weights", "b_in", "b_out", *(ADAPTERS if rank else ())}


@each_format
@each_rank
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_other_dtypes_without_a_gate(device, random, format, rank, dtype):
    step = experts_step(random, token_dtype(format, dtype), *SIZES, activation="gelu")
    check(random, format, rank, *step)


@pytest.mark.parametrize("format", ["fp8", "int4"])
@each_rank
@pytest.mark.parametrize(
    ("option", "recompute"),
    [({"weight_on_input": True}, False), ({"capacity_factor": 0.7}, False), ({}, True)],
    ids=["weight_on_input", "capacity_factor", "recompute"],
)
def test_options(device, random, format, rank, option, recompute):
    dy, case = experts_step(random, "bfloat16", *SIZES, bias=True)
    check(random, format, rank, dy, case | option, recompute=recompute)


@each_format
@each_rank
def test_ragged_and_empty_experts_and_dropped_ids(device, random, format, rank):
    check(random, format, rank, *ragged_step(random, "bfloat16", 200, 136))


@pytest.mark.parametrize("format", ["fp8", "int4"])
@each_rank
@pytest.mark.parametrize(
    "sizes", [(0, 64, 32, 3, 2), (1, 64, 32, 8, 2), (19, 37, 19, 5, 3)], ids=str
)
def test_awkward_sizes(device, random, format, rank, sizes):
    check(random, format, rank, *experts_step(random, "bfloat16", *sizes))


@each_format
@pytest.mark.parametrize("tokens", [5, 270])
def test_asking_for_a_gradient_changes_no_bit_of_the_output(device, random, format, tokens):
    _, case = experts_step(random, "bfloat16", tokens, *SIZES[1:], bias=True)
    quantized, _ = quantized_cases(case, format)
    y = ops.fused_experts(**upload(quantized)[0])
    assert not y.stop_gradient
    with paddle.no_grad():
        assert_same_bits(to_numpy(y), call(ops.fused_experts, **quantized))


@each_format
def test_shared_expert(device, random, format):
    dy, case = shared_step(random, "bfloat16", 211, 136, 40)
    quantized, exact = quantized_cases(case, format)
    expected = reference_gradients.shared_expert(dy, **exact)
    wanted = {name: expected[name] for name in ("x", "gate", "add_to")}
    assert_gradients_close(backward(ops.shared_expert, dy, quantized), wanted, "bfloat16")


@every_format
@each_rank
def test_layer(device, random, format, rank):
    case = layer_case(random, LAYER, "bfloat16", EVERYTHING, format, rank)
    found = check_layer_step(random, case, 211)
    assert {"x", "router.weight", "shared_expert.gate"} <= set(found)
    assert ("experts.lora_in_a" in found) == bool(rank)


@each_dtype
@each_rank
@pytest.mark.parametrize("format", ["fp8", "int4"])
@pytest.mark.parametrize("tokens", [5, 211])
def test_plain_layer(device, random, dtype, rank, format, tokens):
    case = layer_case(random, LAYER, weight_dtype(format, dtype), {}, format, rank)
    check_layer_step(random, case, tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "int4", "mxfp4"])
@each_rank
@pytest.mark.parametrize(
    "sizes", [(701, 1024, 1536, 3, 2), (350, 200, 4096, 3, 2)], ids=["clusters", "sorted rows"]
)
def test_many_rows(device, random, format, rank, sizes):
    check(random, format, rank, *experts_step(random, "bfloat16", *sizes))


@pytest.mark.gpu
@each_format
@each_rank
def test_a_step_takes_tuned_kernels(device, random, format, rank):
    dy, case = experts_step(random, "bfloat16", 270, *SIZES[1:])
    quantized, _ = quantized_cases(adapted(random, case, (rank, rank)), format)
    with (
        takes(device, *LORA_STEP, elsewhere=PORTABLE_STEP)
        if rank
        else takes(device, GEMM, BACKWARD_GEMM)
    ):
        experts_gradients(dy, quantized)
