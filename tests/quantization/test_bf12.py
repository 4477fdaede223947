"""What only bf12 has: 12-bit codes that keep most bfloat16 weights' bits, and its dtypes."""

import copy

import numpy as np
import paddle
import pytest
from support import (
    assert_rows_close,
    assert_same_bits,
    call,
    each_route,
    experts_case,
    load,
    normal,
    state_of,
)
from support.launches import DECODE, GEMM, PORTABLE_GEMM, takes
from support.layers import (
    EVERYTHING,
    HIDDEN,
    auto_cast,
    decorate,
    expected_output,
    new_layer,
    quantized_layer,
)
from support.quantized import check_experts, quantized_cases, read_out

from paddle_moe import Experts, MoELayer, SharedExpert, ops, reference
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor
from paddle_moe.ops import QuantizedWeight
from paddle_moe.ops._dispatch import call_op

BFLOAT16 = FLOATS["bfloat16"]
# Two tiles of outputs and three of inputs, in kernel order.
WIDTH = 384
each_path = pytest.mark.parametrize(
    ("dtype", "tokens", "kernel"),
    [
        ("bfloat16", 12, DECODE),
        ("bfloat16", 96, DECODE),
        ("bfloat16", WIDTH, GEMM),
        ("float32", WIDTH, PORTABLE_GEMM),
    ],
)
each_other_dtype = pytest.mark.parametrize("dtype", ["float16", "float32"])
NO_FLOAT16 = "x must be bfloat16 or float32, since the experts' format is for bfloat16 .*float16"


def from_codes(codes, exponents):
    """One expert's weight from codes [out, in] and each output's exponent, and what it means."""
    bits = (codes[..., None] >> np.arange(12) & 1).reshape(1, WIDTH, -1)
    values = np.packbits(bits.astype(np.uint8), axis=-1, bitorder="little")
    scales = (2.0**exponents).astype(np.float32).reshape(1, WIDTH, 1)
    exponent, mantissa = codes >> 7 & 15, codes & 127
    sizes = np.where(exponent, (1 + mantissa / 128) * 2.0 ** (exponent - 15), mantissa * 2.0**-21)
    expected = (np.where(codes >> 11, -sizes, sizes) * scales).swapaxes(1, 2)
    assert_same_bits(reference.dequantize_weight(values, scales, "bf12", expected.shape), expected)
    weight = QuantizedWeight.from_stored(*map(to_tensor, (values, scales)), "bf12", expected.shape)
    assert_same_bits(call(weight.dequantize), expected.astype(np.float32))
    return weight, expected


@each_path
@pytest.mark.parametrize("matrix", ["w_in", "w_out"])
def test_every_code_in_every_place_is_exact(device, random, matrix, dtype, tokens, kernel):
    # A thread has 16 pairs in a box, and so 32 places for a code.
    n, k = np.indices((WIDTH, WIDTH))
    places = k % 64 // 8 * 4 + n % 16 // 8 * 2 + k % 2
    codes = np.empty_like(places)
    for place in range(32):
        codes[places == place] = random.permutation(WIDTH * WIDTH // 32) % 4096
    assert len(np.unique(places * 4096 + codes)) == 32 * 4096
    weight, expected = from_codes(codes, random.integers(-20, 21, WIDTH))
    with takes(device, kernel):
        np.testing.assert_array_equal(read_out(matrix, weight, dtype, tokens), expected)


@each_path
def test_every_scale_is_exact(device, random, dtype, tokens, kernel):
    # These codes are at least 1 in size, so that no result is subnormal.
    codes = random.integers(0, 4096, (WIDTH, WIDTH)) | 15 << 7
    weight, expected = from_codes(codes, np.resize(np.arange(-126, 128), WIDTH))
    with takes(device, kernel):
        np.testing.assert_array_equal(read_out("w_out", weight, dtype, tokens), expected)


def round_trip(w):
    """The dequantised weight and its scales. The reference must store the same bytes."""
    weight = ops.quantize_weight(to_tensor(w), "bf12")
    stored = reference.quantize_weight(w, "bf12")
    for actual, expected in zip(weight.stored(), stored, strict=True):
        assert_same_bits(to_numpy(actual), expected)
    return call(weight.dequantize, "bfloat16"), stored[1][..., 0]


@pytest.mark.parametrize("exponent", [-126, -120, -105, -7, 0, 30, 127])
def test_every_weight_keeps_its_bits_or_moves_by_half_a_step(device, exponent):
    """One output has every bfloat16 that fits under the scale."""
    magnitudes = np.arange((exponent + 128) << 7, dtype=np.uint16)
    w = np.concatenate([magnitudes, magnitudes | 0x8000]).view(BFLOAT16)[:, None]
    after, (scale,) = round_trip(w)
    assert scale == 2.0**exponent
    exact = w.astype(np.float64)
    kept = np.abs(exact) >= 2.0 ** (exponent - 14)
    assert_same_bits(after[kept], w[kept])
    step = 2.0 ** (exponent - 21)
    nearest = np.rint(exact / step) * step  # Ties go to even, and a zero keeps its sign.
    assert_same_bits(after.astype(np.float64), nearest)


def test_the_error_is_at_most_2_to_the_minus_22_of_an_outputs_largest(device, random):
    w = normal(random, "bfloat16", 2, 515, 40, scale=np.exp(4 * random.standard_normal((515, 40))))
    after = round_trip(w)[0]
    errors, largest = (np.abs(each.astype(np.float64)) for each in (after - w, w))
    assert errors.any()
    assert (errors <= 2.0**-22 * largest.max(axis=1, keepdims=True)).all()
    assert_same_bits(round_trip(after)[0], after)


def test_a_scale_is_the_extremes_power_of_two_and_never_subnormal(device):
    exponents = np.arange(-133, 128)
    for factor in (1, -1, 1.5):
        scales = round_trip((factor * 2.0**exponents).astype(BFLOAT16)[None])[1]
        assert np.array_equal(scales, 2.0 ** np.maximum(exponents, -126))
    assert round_trip(np.zeros((3, 1), BFLOAT16))[1] == 2.0**-126


def test_it_takes_three_quarters_of_the_memory(device, random):
    w = normal(random, "bfloat16", 2, 384, 512)
    weight = ops.quantize_weight(to_tensor(w), "bf12", gated=True)
    for values, scales in (weight.stored(), (weight.values, weight.scales)):
        assert to_numpy(values).nbytes == w.nbytes * 3 // 4
        assert to_numpy(scales).nbytes == 4 * 2 * 512


@pytest.mark.parametrize("inputs", [1, 3, 31, 33, 127, 129, 257])
def test_an_odd_row_ends_in_half_a_byte_of_zeros(device, random, inputs):
    w = -random.uniform(1, 100, (2, inputs, 5)).astype(BFLOAT16)
    assert_same_bits(round_trip(w)[0], w)
    values = to_numpy(ops.quantize_weight(to_tensor(w), "bf12").stored()[0])
    assert values.shape == (2, 5, (3 * inputs + 1) // 2)
    assert (values[..., -1] >> 3 == 1).all()  # the last code's sign, and nothing above it


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("hidden", "inner"), [(33, 129), (127, 31)])
def test_experts_with_odd_numbers_of_inputs(device, random, dtype, hidden, inner):
    check_experts(device, "bf12", experts_case(random, dtype, 19, hidden, inner, 3, 2, bias=True))


@each_route
@pytest.mark.parametrize("tokens", [19, 270])
def test_a_layer_gives_the_unquantized_layers_results(device, random, tokens, composed):
    layer, state = new_layer(random, "bfloat16", composed=composed)
    x = normal(random, "bfloat16", tokens, HIDDEN)
    assert_rows_close(call(layer.quantize("bf12"), x), expected_output(state, x, 3, EVERYTHING))


def test_a_layer_that_is_cast_to_float32_keeps_float32s_tolerance(random):
    layer, state = new_layer(random, "bfloat16")
    x = normal(random, "float32", 19, HIDDEN)
    y = call(layer.quantize("bf12").to(dtype="float32"), x)
    assert y.dtype == np.float32
    assert_rows_close(y, expected_output(state, x, 3, EVERYTHING))


@each_other_dtype
def test_only_bfloat16_weights_are_quantized(device, dtype):
    w = np.full((8, 8), 1 + 2**-10, FLOATS[dtype])
    with pytest.raises(ValueError, match=f"got {dtype}, which has more mantissa .* to bfloat16"):
        call(ops.quantize_weight, w, "bf12")
    settings = {"format": "bf12", "experts": 0, "inputs": 8, "outputs": 8, "gated": False}
    with pytest.raises(ValueError, match=f"w must be bfloat16, since .* got {dtype}"):
        call_op("quantize_weight", {"w": to_tensor(w)}, settings)
    with pytest.raises(ValueError, match="bf12 is for bfloat16 weights"):
        reference.quantize_weight(w, "bf12")


@each_other_dtype
@pytest.mark.parametrize(
    ("kind", "sizes"), [(MoELayer, (8, 8, 4, 2)), (Experts, (8, 8, 4)), (SharedExpert, (8, 8))]
)
def test_only_bfloat16_layers_are_quantized(kind, sizes, dtype):
    with paddle.LazyGuard():
        empty = kind(*sizes, dtype)
    for layer in (kind(*sizes, dtype), empty):
        with pytest.raises(ValueError, match=f"quantise .*w_in: bf12 is for bfloat16 .* {dtype}"):
            layer.quantize("bf12")


@pytest.mark.parametrize("tokens", [0, 5, 270])
def test_a_float16_x_is_refused(device, random, tokens):
    case = experts_case(random, "float16", tokens, 72, 40, 3, 2)
    with pytest.raises(ValueError, match=NO_FLOAT16):
        call(ops.fused_experts, **quantized_cases(case, "bf12")[0])
    shared, _ = quantized_cases(case | {name: case[name][0] for name in ("w_in", "w_out")}, "bf12")
    with pytest.raises(ValueError, match=NO_FLOAT16):
        call(ops.shared_expert, case["x"], shared["w_in"], shared["w_out"])


@each_route
@pytest.mark.parametrize("way", ["to", "decorate", "auto_cast"])
def test_a_layer_that_becomes_float16_refuses_to_run(random, way, composed):
    small, x = quantized_layer(random, "bf12", composed), normal(random, "float32", 5, HIDDEN)
    if way == "to":
        small.to(dtype="float16")
    elif way == "decorate":
        decorate(paddle.nn.Sequential(small), "float16")
    level = {"to": "O0", "decorate": "O2", "auto_cast": "O1"}[way]
    with auto_cast(level, "float16"), pytest.raises(ValueError, match=NO_FLOAT16):
        call(small, x.astype(np.float16) if way == "to" else x)


def test_a_state_dict_makes_no_float16_layer_run(random):
    small, x = quantized_layer(random, "bf12"), normal(random, "float16", 5, HIDDEN)
    state = state_of(copy.deepcopy(small).to(dtype="float16"))
    half = new_layer(random, "float16")[0]
    with pytest.raises(ValueError, match="quantised in the state dict, but not in the layer"):
        load(half, state)
    with pytest.raises(ValueError, match="says bf12, but the layer is in int8"):
        load(half.quantize("int8"), state)
    with pytest.raises(ValueError, match=NO_FLOAT16):
        call(load(small.to(dtype="float16"), state), x)
