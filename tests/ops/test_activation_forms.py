"""Activations with worked values, on each of the kernels that has an activation."""

import math

import numpy as np
import paddle
import pytest
from support import (
    GATED,
    LIMIT,
    assert_matches_reference,
    assert_rows_close,
    call,
    each_dtype,
    each_half_dtype,
    each_route,
    experts_case,
    normal,
    random_layer,
)
from support.backward import assert_gradients_match_reference, ragged_step, shared_step
from support.launches import (
    BACKWARD_GEMM,
    DECODE,
    GEMM,
    PORTABLE_GEMM,
    PORTABLE_WEIGHT_GRADIENT,
    TRAINING_GEMM,
    WEIGHT_GRADIENT,
    takes,
)
from support.layers import expected_output
from support.quantized import check_experts, each_format

from paddle_moe import Activation, ops, reference

GATES, UPS = [-2, 1, 3], [-4, 0.5, 4]


def swish(x, alpha=1):
    return x / (1 + math.exp(-alpha * x))


# Each activation's values for GATES and UPS.
WORKED = {
    Activation("clamped_swiglu", alpha=0.75, limit=LIMIT): [
        swish(-2, 0.75) * (1 - LIMIT),
        swish(1, 0.75) * 1.5,
        swish(LIMIT, 0.75) * (1 + LIMIT),
    ],
    "geglu_tanh": [-0.045402306 * -4, 0.841191991 * 0.5, 2.996362608 * 4],
    "relu2": [0, 1, 9],
    Activation("swiglu_limit_before", limit=LIMIT): [
        swish(-2) * -LIMIT,
        swish(1) * 0.5,
        swish(LIMIT) * LIMIT,
    ],
    Activation("swiglu_limit_after", limit=LIMIT): [
        swish(-2) * -LIMIT,
        swish(1) * 0.5,
        LIMIT * LIMIT,
    ],
}
each_form = pytest.mark.parametrize("activation", WORKED, ids=str)
each_path = pytest.mark.parametrize(("tokens", "kernel"), [(5, DECODE), (211, GEMM)])


def activate(z, activation):
    """The activation of z [N], as a GEMM's bias."""
    z = np.float32([z])
    x, w = np.zeros((1, 1), np.float32), np.zeros((1, *z.shape), np.float32)
    return call(ops.grouped_gemm, x, w, np.int32([1]), bias=z, activation=activation)[0]


@each_form
def test_worked_values(device, activation):
    z = GATES + UPS * (activation in GATED)
    np.testing.assert_allclose(
        reference.activate(np.array(z, float), activation), WORKED[activation], 1e-7
    )
    np.testing.assert_allclose(activate(z, activation), WORKED[activation], 1e-5)


@each_form
def test_a_nan_is_not_clamped_away(device, activation):
    z = [np.nan, 1, 1, np.nan] if activation in GATED else [np.nan]
    assert np.isnan(activate(z, activation)).all()


@each_form
@each_half_dtype
@each_path
def test_inference(device, random, activation, dtype, tokens, kernel):
    case = experts_case(random, dtype, tokens, 136, 200, 3, 2, activation, bias=True)
    with takes(device, kernel):
        assert_matches_reference("fused_experts", **case)


@each_form
@each_format
@each_path
def test_quantized(device, random, activation, format, tokens, kernel):
    case = experts_case(random, "bfloat16", tokens, 136, 200, 3, 2, activation, bias=True)
    with takes(device, kernel):
        check_experts(device, format, case)


@each_form
@each_half_dtype
def test_training(device, random, activation, dtype):
    step = ragged_step(random, dtype, 72, 136, activation=activation, bias=True)
    kernels = TRAINING_GEMM, GEMM, BACKWARD_GEMM, WEIGHT_GRADIENT
    with takes(device, *kernels, elsewhere=(PORTABLE_GEMM, PORTABLE_WEIGHT_GRADIENT)):
        assert_gradients_match_reference("fused_experts", dtype, *step)


@each_form
@each_dtype
def test_shared_expert(device, random, activation, dtype):
    dy, case = shared_step(random, dtype, 211, 72, 136, activation=activation)
    assert_matches_reference("shared_expert", **case)
    assert_gradients_match_reference("shared_expert", dtype, dy, case)


@each_form
@each_route
@pytest.mark.parametrize("tokens", [5, 211])
def test_a_layer_with_a_shared_expert(device, random, activation, composed, tokens):
    options = {"dtype": "float16", "activation": activation, "shared_intermediate_size": 72}
    layer, state = random_layer(random, (136, 40, 4, 2), composed, **options)
    x = normal(random, "float16", tokens, 136)
    with paddle.no_grad():
        y = call(layer, x)
    assert_rows_close(y, expected_output(state, x, 2, {"activation": activation}))
