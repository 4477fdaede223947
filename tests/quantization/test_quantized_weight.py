"""Quantising weights and rows, and the conversions between the stored form and kernel order."""

import ml_dtypes
import numpy as np
import paddle
import pytest
from support import assert_same_bits, call, each_dtype, normal
from support.quantized import ALL_FORMATS, quantizable

from paddle_moe import ops, reference
from paddle_moe._dtypes import FLOATS, to_numpy, to_tensor
from paddle_moe.ops import QuantizedWeight

each_format = pytest.mark.parametrize("format", ALL_FORMATS)
SHAPES = [
    ((2, 256, 256), True),
    ((3, 200, 272), True),
    ((2, 131, 150), True),
    ((2, 129, 131), False),
    ((1, 1, 1), False),
    ((77, 18), True),
]


def stored(weight):
    return tuple(map(to_numpy, weight.stored()))


def quantize(w, format, gated=False):
    return ops.quantize_weight(to_tensor(quantizable(w, format)), format, gated=gated)


def assert_same_arrays(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert_same_bits(one, other)


@each_format
@each_dtype
@pytest.mark.parametrize(("shape", "gated"), SHAPES)
def test_weights_have_the_bits_of_the_specification(device, random, format, dtype, shape, gated):
    w = normal(random, dtype, *shape, scale=np.exp(random.standard_normal(shape[-1])))
    weight = quantize(w, format, gated)
    expected = reference.quantize_weight(quantizable(w, format), format, gated=gated)
    assert (weight.format, weight.shape, weight.gated) == (format, shape, gated)
    assert_same_arrays(stored(weight), expected)
    wide = reference.dequantize_weight(*expected, format, shape, gated=gated)
    assert_same_bits(call(weight.dequantize, dtype), wide.astype(np.float32).astype(FLOATS[dtype]))


@each_format
@pytest.mark.parametrize(("shape", "gated"), SHAPES)
def test_any_stored_bytes_survive_kernel_order(device, random, format, shape, gated):
    shapes = QuantizedWeight.stored_shapes(format, shape, gated=gated)
    values = random.integers(0, 256, shapes.values, np.uint8)
    codes = values[..., : -shapes.scales[-1]] if format.endswith("_zp") else values
    if format.startswith(("int4", "mxfp4", "bf12")) and shape[-2] % 2:
        codes[..., -1] &= 15
    zero_points = values[..., codes.shape[-1] :]
    zero_points[:] = random.integers(-8, 8, zero_points.shape, np.int8).view(np.uint8)
    scales = normal(random, "float32", *shapes.scales)
    if format == "mxfp4":
        scales = random.integers(1, 256, shapes.scales, np.uint8)
    weight = QuantizedWeight.from_stored(
        to_tensor(values), to_tensor(scales), format, shape, gated=gated
    )
    assert_same_arrays(stored(weight), (values, scales))
    ordered = tuple(weight.values.shape), tuple(weight.scales.shape)
    assert ordered == QuantizedWeight.kernel_shapes(format, shape, gated=gated)
    # The padding is zero, so it adds no bit and no scale.
    bits = np.unpackbits(codes).sum() + np.unpackbits(zero_points & 15).sum()
    assert np.unpackbits(to_numpy(weight.values)).sum() == bits
    assert np.count_nonzero(to_numpy(weight.scales)) == scales.size


@pytest.mark.parametrize(
    ("format", "column", "values", "scale"),
    [
        ("fp8", [896, -2, 34, 38], [0x7E, 0xB8, 0x58, 0x5A], 2),
        ("int8", [-254, 1, 3, 254], [0x81, 0, 2, 0x7F], 2),
        ("int4", [-16, 1, 3, 16, -5], [0x08, 0x72, 0x0E], 2),
        ("int4", [16, -2], [0x18], -2),
        ("int4_g32", [-16, 1, 3, 16, -5], [0x08, 0x72, 0x0E], 2),
        ("int4_g64_zp", [-6, 24, 0, 5], [0x78, 0xDB, 0xFB], 2),
        ("fp8_per_output", [896, -2, 34, 38], [0x7E, 0xB8, 0x58, 0x5A], 2),
        ("fp8_ue8m0", [640, -2, 34, 38], [0x7A, 0xB8, 0x58, 0x5A], 2),
        ("mxfp4", [-12, 1, 3, 8, -5], [0x1F, 0x63, 0x0C], 128),
        ("bf12", [-6, 1, 3 * 2**-19], [0xC0, 0x0F, 0x68, 0x03, 0x00], 4),
    ],
)
def test_worked_examples_of_the_stored_form(device, format, column, values, scale):
    actual = stored(quantize(np.array(column, np.float32)[:, None], format))
    assert actual[0].tolist() == [values]
    np.testing.assert_allclose(actual[1], [[scale]], rtol=2**-23)


def test_int4_has_less_error_than_rounding_to_seven(device, random):
    w = normal(random, "float32", 128, 512)
    step = np.abs(w).max(axis=0) / 7
    to_seven = np.mean((np.rint(w / step) * step - w) ** 2)
    assert np.mean((call(quantize(w, "int4").dequantize) - w) ** 2) < 0.82 * to_seven


@each_format
def test_gate_and_up_share_no_scale(device, random, format):
    gate, up = normal(random, "float32", 40, 24, scale=1e6), normal(random, "float32", 40, 24)
    both = call(quantize(np.hstack([gate, up]), format, True).dequantize)
    assert_same_bits(both[:, 24:], call(quantize(up, format).dequantize))


@each_format
@pytest.mark.parametrize("value", [0, 1e-44, 6e-38, -6e-38, 3e38])
def test_fault_zero_tiny_and_huge_blocks_stay_finite(device, format, value):
    if (
        format in ("mxfp4", "fp8_ue8m0") and value
    ):  # The scales are powers of two, so few values stay exact.
        value = np.copysign(1.5 * 2 ** np.floor(np.log2(abs(value))), value)
    w = quantizable(np.full((128, 3), value, np.float32), format).astype(np.float32)
    weight = quantize(w, format)
    assert_same_arrays(stored(weight), reference.quantize_weight(w, format))
    least = np.finfo(np.float32).tiny
    np.testing.assert_allclose(call(weight.dequantize), w, rtol=1e-6, atol=least if value else 0)
    rows = reference.dequantize_rows(*call(ops.quantize_rows, w.T))
    np.testing.assert_allclose(rows, w.T, rtol=1e-6, atol=least if value else 0)


@each_format
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite_is_reported(device, random, monkeypatch, format, value):
    w = normal(random, "float32", 3, 200, 10)
    w[1, 150, 4] = value
    if device != "cpu":
        wide = call(quantize(w, format).dequantize)
        assert np.isnan(wide[1, 150, 4]) and np.isfinite(wide[[0, 2]]).all()
        monkeypatch.setenv("PADDLE_MOE_CHECK", "1")
    with pytest.raises(ValueError, match="w must be finite, got NaN or infinity in expert 1"):
        quantize(w, format)


def test_stored_values_may_be_int8(device, random):
    values, scales = reference.quantize_weight(normal(random, "float32", 9, 5), "int8")
    weight = QuantizedWeight.from_stored(
        to_tensor(values.view(np.int8)), to_tensor(scales), "int8", (9, 5)
    )
    assert_same_arrays(stored(weight), (values, scales))


@pytest.mark.skipif(not hasattr(paddle, "float8_e4m3fn"), reason="Paddle 2.6 has no FP8 dtype")
def test_stored_values_may_be_float8(random):
    values, scales = reference.quantize_weight(normal(random, "float32", 9, 5), "fp8")
    numbers = values.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    weight = QuantizedWeight.from_stored(
        to_tensor(numbers).astype("float8_e4m3fn"), to_tensor(scales), "fp8", (9, 5)
    )
    assert_same_arrays(stored(weight), (values, scales))


@each_dtype
@pytest.mark.parametrize("shape", [(0, 64), (1, 1), (5, 131), (19, 200), (3, 7, 256), (111, 400)])
def test_rows_have_the_bits_of_the_specification(device, random, dtype, shape):
    x = normal(random, dtype, *shape, scale=np.exp(2 * random.standard_normal(shape[-1])))
    for ue8m0 in (False, True):
        expected = reference.quantize_rows(x, ue8m0=ue8m0)
        assert_same_arrays(call(ops.quantize_rows, x, ue8m0=ue8m0), expected)
    assert (np.frexp(expected[1])[0] == 0.5).all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_row_that_is_not_finite_stays_so(device, value):
    x = np.ones((2, 200), np.float32)
    x[1, 130] = value
    with np.errstate(invalid="ignore"):
        rows = reference.dequantize_rows(*call(ops.quantize_rows, x))
    assert np.isnan(rows[1, 130]) and np.isfinite(rows[0]).all()


@pytest.mark.parametrize(
    ("w", "format", "gated", "error", "message"),
    [
        (np.ones((4, 4), np.float32), "int2", False, ValueError, "format must be one of fp8"),
        (np.ones(4, np.float32), "fp8", False, ValueError, r"\[E, in, out\] or \[in, out\]"),
        (np.ones((4, 3), np.float32), "fp8", True, ValueError, "even last size"),
        (np.ones((0, 4), np.float32), "int8", False, ValueError, "inputs must be from 1"),
        (np.ones((4, 4), np.int32), "int4", False, ValueError, "w must be float32 or"),
        (np.ones((4, 4), np.float32), "fp8", "yes", TypeError, "gated must be True or False"),
        ([[1.0]], "fp8", False, TypeError, "w must be a paddle.Tensor"),
    ],
)
def test_bad_weights(w, format, gated, error, message):
    with pytest.raises(error, match=message):
        call(ops.quantize_weight, w, format, gated=gated)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": np.ones((6, 9), np.uint8)}, r"values must have shape .* \[6, 5\]"),
        ({"values": np.ones((6, 5), np.float32)}, "values must be uint8 or int8"),
        ({"scales": np.ones((6, 2), np.float32)}, r"scales must have shape .* \[6, 1\]"),
        ({"scales": np.ones((6, 1), np.float16)}, "scales must be float32"),
    ],
)
def test_bad_stored_forms(device, change, message):
    good = {"values": np.ones((6, 5), np.uint8), "scales": np.ones((6, 1), np.float32)}
    with pytest.raises(ValueError, match=message):
        call(QuantizedWeight.from_stored, **good | change, format="int4", shape=(9, 6))
