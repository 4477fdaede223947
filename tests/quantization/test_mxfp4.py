"""What only MXFP4 has: E2M1 codes, and scales that are exponents."""

import numpy as np
import pytest
from support import assert_same_bits, call, each_dtype, each_half_dtype, experts_case, normal
from support.back_ends import is_tuned
from support.launches import DECODE, GEMM, takes
from support.quantized import check_experts, read_out

from paddle_moe import ops, reference
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor
from paddle_moe.ops import QuantizedWeight

# Two tiles of outputs and three of inputs, in kernel order.
WIDTH = 384
each_path = pytest.mark.parametrize(("tokens", "kernel"), [(96, DECODE), (WIDTH, GEMM)])


def from_stored(values, scales):
    shape = len(values), 2 * values.shape[-1], values.shape[-2]
    return QuantizedWeight.from_stored(to_tensor(values), to_tensor(scales), "mxfp4", shape)


@each_path
@pytest.mark.parametrize("matrix", ["w_in", "w_out"])
@pytest.mark.parametrize(
    ("dtype", "least", "most"), [("bfloat16", 100, 150), ("float16", 114, 140)]
)
def test_every_code_in_every_place_is_exact(
    device, random, dtype, least, most, matrix, tokens, kernel
):
    # Each place holds another code in each of the 16 experts.
    first = random.integers(0, 16, (WIDTH, WIDTH))
    codes = ((first + np.arange(16)[:, None, None]) % 16).astype(np.uint8)
    values = codes[..., 0::2] | codes[..., 1::2] << 4
    scales = random.integers(least, most + 1, (16, WIDTH, WIDTH // 32), np.uint8)
    numbers = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * np.where(codes < 8, 1, -1)
    expected = (numbers * 2.0 ** (scales.repeat(32, -1) - 127.0)).swapaxes(1, 2)

    weight = from_stored(values, scales)
    assert_same_bits(reference.dequantize_weight(values, scales, "mxfp4", weight.shape), expected)
    assert_same_bits(call(weight.dequantize), expected.astype(np.float32))
    with takes(device, kernel):
        np.testing.assert_array_equal(read_out(matrix, weight, dtype, tokens), expected)


def with_scale(scale):
    """Every weight has the code 1.5, and output 5 has this scale for its third group."""
    scales = np.full((1, WIDTH, WIDTH // 32), 127, np.uint8)
    scales[0, 5, 2] = scale
    return from_stored(np.full((1, WIDTH, WIDTH // 2), 0x33, np.uint8), scales)


@each_path
@pytest.mark.parametrize("exponent", [-90, 33, 34])
def test_the_ends_of_the_tuned_kernels_range_of_scales(device, exponent, tokens, kernel):
    with takes(device, kernel):
        (w,) = read_out("w_out", with_scale(127 + exponent), "bfloat16", tokens)
    assert (np.delete(w, 5, axis=1) == 1.5).all()
    if exponent > 33 and is_tuned(device):
        assert not np.isfinite(w[64:96, 5]).any()
    else:
        assert (w[64:96, 5] == 1.5 * 2.0**exponent).all()


@each_path
@each_half_dtype
def test_a_nan_scale_spoils_only_its_output(device, dtype, tokens, kernel):
    weight = with_scale(255)
    spoiled = np.zeros(weight.shape, bool)
    spoiled[0, 64:96, 5] = True
    assert np.array_equal(np.isnan(call(weight.dequantize)), spoiled)
    wide = reference.dequantize_weight(*map(to_numpy, weight.stored()), "mxfp4", weight.shape)
    assert np.array_equal(np.isnan(wide), spoiled)
    with takes(device, kernel):
        (w,) = read_out("w_out", weight, dtype, tokens)
    assert not np.isfinite(w[:, 5]).any()
    assert (np.delete(w, 5, axis=1) == 1.5).all()


def round_trip(w):
    """The dequantised weight and its scales. The reference must store the same bytes."""
    weight = ops.quantize_weight(to_tensor(w), "mxfp4")
    stored = reference.quantize_weight(w, "mxfp4")
    for actual, expected in zip(weight.stored(), stored, strict=True):
        assert_same_bits(to_numpy(actual), expected)
    return call(weight.dequantize), stored[1]


@each_dtype
@pytest.mark.parametrize("scale", [2.0**-9, 1, -1, 2.0**11])
def test_ties_go_to_the_even_code_and_zero_keeps_its_sign(device, dtype, scale):
    w = np.array([[6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 0, 0.125]]).T * scale
    nearest = np.array([[6, 0, 1, 1, 2, 2, 4, 4, 0, 0]]).T * float(scale)
    assert_same_bits(round_trip(w.astype(FLOATS[dtype]))[0], nearest.astype(np.float32))


def test_weights_beside_a_tie_go_to_the_nearer_code(device):
    ties = np.float32([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    w = np.concatenate([np.float32([6]), *(np.nextafter(ties, np.float32(to)) for to in (0, 9))])
    below, above = [0, 0.5, 1, 1.5, 2, 3, 4], [0.5, 1, 1.5, 2, 3, 4, 6]
    assert round_trip(w[:, None])[0].ravel().tolist() == [6, *below, *above]


def test_a_scale_is_the_least_that_clips_nothing(device):
    exponents = np.arange(-127, 126)
    greatest = (6 * 2.0**exponents).astype(np.float32)
    assert round_trip(greatest[None])[1].ravel().tolist() == list(exponents + 127)
    beyond = np.nextafter(greatest, np.float32(np.inf))
    assert round_trip(-beyond[None])[1].ravel().tolist() == list(exponents + 128)


def test_quantising_again_changes_no_weight(device, random):
    once = round_trip(normal(random, "float32", 2, 77, 40))[0]
    assert_same_bits(round_trip(once)[0], once)


@each_half_dtype
@pytest.mark.parametrize(("tokens", "kernel"), [(5, DECODE), (211, GEMM)])
@pytest.mark.parametrize(("hidden", "inner"), [(8, 24), (40, 168), (264, 88)])
def test_a_short_last_group_has_its_own_scale(device, random, dtype, tokens, kernel, hidden, inner):
    case = experts_case(random, dtype, tokens, hidden, inner, 3, 2, bias=True)
    for w in (case["w_in"], case["w_out"]):
        w[:, w.shape[1] // 32 * 32 :] *= 4
    with takes(device, kernel):
        check_experts(device, "mxfp4", case)


def test_scales_must_be_bytes(device):
    with pytest.raises(ValueError, match="scales must be uint8"):
        from_stored(np.ones((1, 4, 16), np.uint8), np.ones((1, 4, 1), np.float32))
