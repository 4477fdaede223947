"""A float32 router beside half-precision tokens, which a GPU multiplies on its tensor cores."""

import numpy as np
import paddle
import pytest
from support import assert_same_bits, call, each_half_dtype, normal, random_layer
from support.back_ends import is_hopper, is_tuned
from support.backward import backward
from support.launches import (
    BACKWARD_GEMM,
    DECODE,
    GEMM,
    MIXED_GEMM,
    ONLY_MIXED,
    TRAINING_GEMM,
    WEIGHT_GRADIENT,
    router_kernel,
    takes,
)

from paddle_moe import ops, reference, reference_gradients
from paddle_moe._dtypes import FLOATS

# Summing 7168 terms in turn in float32 is off by 1.6e-6. Weights of 16 bits would be off by 3e-6,
# and sums that stayed in the tensor cores by 1e-5.
FLOAT32_ERROR = 1e-6
EXACT = {"out_dtype": "float32"}


def errors(actual, expected, axis=None):
    difference = actual.astype(np.float64) - expected
    return np.linalg.norm(difference, axis=axis) / np.linalg.norm(expected, axis=axis)


def logits_of(device, x, weights):
    with takes(device, router_kernel(len(x)), **ONLY_MIXED):
        return call(ops.router_gemm, x, weights, **EXACT)


@each_half_dtype
@pytest.mark.parametrize("mean", [0, 1], ids=["centred", "positive"])
@pytest.mark.parametrize("tokens", [1, 16, 17, 130, 1100])
def test_logits_have_float32s_accuracy(device, random, dtype, mean, tokens):
    """Terms of one sign show an error that always points one way."""
    x = (normal(random, "float32", tokens, 7168) + mean).astype(FLOATS[dtype])
    weights = (normal(random, "float32", 136, 7168) + mean) / 50
    logits = logits_of(device, x, weights)
    assert errors(logits, reference.router_gemm(x, weights)) < FLOAT32_ERROR
    assert_same_bits(logits_of(device, x, weights), logits)


@pytest.mark.gpu
@each_half_dtype
@pytest.mark.parametrize("experts", [1, 40, 200, 520])
@pytest.mark.parametrize("tokens", [9, 33, 250, 700, 2100, 4500, 8200])
def test_tiles_of_every_shape(device, random, dtype, tokens, experts):
    x, weights = normal(random, dtype, tokens, 1096), normal(random, "float32", experts, 1096)
    expected = reference.router_gemm(x, weights)
    worst = np.abs(logits_of(device, x, weights) - expected).max()
    assert worst < 10 * FLOAT32_ERROR * 1096**0.5


@each_half_dtype
@pytest.mark.parametrize("tokens", [16, 200])
def test_weights_far_outside_float16s_range(device, random, dtype, tokens):
    scales = np.float32([1e-25, 1e-9, 1e-5, 1, 7e4, 1e9, 1e25, 1])[:, None]
    x, weights = normal(random, dtype, tokens, 520), scales * normal(random, "float32", 8, 520)
    weights[-1, ::2] *= 1e-12
    weights[-1, 64:192] = 0
    found = errors(logits_of(device, x, weights), reference.router_gemm(x, weights), axis=0)
    assert found.max() < FLOAT32_ERROR


@each_half_dtype
@pytest.mark.parametrize("tokens", [5, 200])
def test_nan_stays_in_its_token_and_its_expert(device, random, dtype, tokens):
    x, weights = normal(random, dtype, tokens, 1096), normal(random, "float32", 24, 1096)
    x[3, 1095], weights[7, 0] = np.nan, np.nan
    expected = np.isnan(reference.router_gemm(x, weights))
    assert np.array_equal(np.isnan(logits_of(device, x, weights)), expected)


@each_half_dtype
@pytest.mark.parametrize("sizes", [(3, 72, 4), (211, 200, 24), (5000, 392, 136)], ids=str)
def test_gradients_have_float32s_accuracy(device, random, dtype, sizes):
    tokens, hidden, experts = sizes
    case = {
        "hidden_states": normal(random, dtype, tokens, hidden),
        "router_weights": normal(random, "float32", experts, hidden),
    }
    dy = normal(random, "float32", tokens, experts)
    with takes(device, router_kernel(tokens), MIXED_GEMM, **ONLY_MIXED):
        found = backward(ops.router_gemm, dy, case | EXACT)
    exact = reference_gradients.router_gemm(dy, **case)
    assert errors(found["router_weights"], exact["router_weights"]) < FLOAT32_ERROR
    # x's gradient is rounded to x's dtype, and that rounding is all that shows of its error.
    dx = exact["hidden_states"]
    rounding = errors(dx.astype(found["hidden_states"].dtype), dx)
    assert errors(found["hidden_states"], dx) < 1.01 * rounding


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 128, 270])
def test_a_layer_stays_on_tensor_cores(device, random, tokens):
    if not is_tuned(device):
        pytest.skip("only a tuned back end has other kernels for the experts")
    layer, _ = random_layer(random, (136, 72, 8, 2), dtype="bfloat16", router_dtype="float32")
    x = normal(random, "bfloat16", tokens, 136)
    router = router_kernel(tokens) if is_hopper(device) else MIXED_GEMM
    with takes(device, router, DECODE if tokens <= 128 else GEMM), paddle.no_grad():
        call(layer, x)
    with takes(device, router, MIXED_GEMM, TRAINING_GEMM, GEMM, BACKWARD_GEMM, WEIGHT_GRADIENT):
        backward(layer, x, {"x": x})
