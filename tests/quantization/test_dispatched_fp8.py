"""What an expert-parallel dispatch hands over: x in FP8, and the masked layout on any format."""

import numpy as np
import paddle
import pytest
from support import (
    GATED,
    Graph,
    assert_rows_close,
    assert_same_bits,
    call,
    each_dtype,
    experts_case,
    normal,
)
from support.backward import each_tracer
from support.launches import DECODE, GEMM, takes
from support.quantized import (
    ALL_FORMATS,
    FP8_FORMATS,
    assert_experts_close,
    quantized_cases,
    quantized_pair,
)

from paddle_moe import ops, reference
from paddle_moe._dtypes import to_numpy, to_tensor

each_fp8 = pytest.mark.parametrize("format", FP8_FORMATS)


def as_pair(x, format="fp8"):
    return ops.quantize_rows(to_tensor(x), ue8m0=format == "fp8_ue8m0")


@each_fp8
@pytest.mark.parametrize(("tokens", "dtype"), [(5, "bfloat16"), (60, "float16"), (300, "bfloat16")])
def test_a_pair_gives_the_bits_of_the_x_that_it_came_from(device, random, format, tokens, dtype):
    case = experts_case(random, dtype, tokens, 272, 136, 3, 2, bias=True)
    quantized, dequantized = quantized_cases(case, format)
    with takes(device, DECODE if tokens <= 128 else GEMM):
        y = call(
            ops.fused_experts, **quantized | {"x": as_pair(case["x"], format)}, out_dtype=dtype
        )
    assert_experts_close(device, format, y, dequantized)
    assert_same_bits(y, call(ops.fused_experts, **quantized))


@pytest.mark.parametrize("shape", [(0,), (2, 3)])
def test_a_pair_may_have_any_leading_axes_and_gives_bfloat16(device, random, shape):
    case, _ = quantized_cases(experts_case(random, "bfloat16", np.prod(shape), 32, 16, 3, 2), "fp8")
    for name in ("x", "expert_ids", "weights"):
        case[name] = case[name].reshape(*shape, case[name].shape[-1])
    y = call(ops.fused_experts, **case | {"x": as_pair(case["x"])})
    assert_same_bits(y, call(ops.fused_experts, **case))


@pytest.mark.parametrize(
    ("format", "hidden", "change", "error", "message"),
    [
        ("int4", 32, {}, ValueError, "only if the weights are in FP8 too"),
        (None, 32, {}, TypeError, "only if the weights are in FP8 too"),
        ("fp8", 24, {}, ValueError, "must be a multiple of 16, got 24"),
        ("fp8", 32, {"weight_on_input": True}, ValueError, "weight_on_input needs x unquantised"),
        ("fp8", 32, {"out_dtype": "int8"}, ValueError, "out_dtype must be float32, float16 or"),
        (
            "fp8",
            32,
            {"x": lambda v, s: (v,)},
            TypeError,
            r"a tuple \(values, scales\), got 1 items",
        ),
        ("fp8", 32, {"x": lambda v, s: (s, s)}, ValueError, "x's values must be uint8"),
        ("fp8", 32, {"x": lambda v, s: (v, v)}, ValueError, "x's scales must be float32"),
        ("fp8", 32, {"x": lambda v, s: (v, s.reshape([1, 4]))}, ValueError, r"shape \[4, 1\]"),
        (
            "fp8",
            32,
            {"x": lambda v, s: s, "out_dtype": "float16"},
            ValueError,
            "unless x is an FP8",
        ),
    ],
)
def test_bad_pairs(random, format, hidden, change, error, message):
    case = experts_case(random, "bfloat16", 4, hidden, 16, 3, 2)
    x = change.get("x", lambda *pair: pair)(*as_pair(case["x"]))
    case = quantized_cases(case, format)[0] if format else case
    with pytest.raises(error, match=message):
        call(ops.fused_experts, **case | change | {"x": x})


def masked_case(random, format, dtype, activation, counts=(19, 0, 140, 1), inputs=144):
    """x, counts and the bias, then the weight and what it stands for. Spare rows are NaN."""
    counts, gated = np.array(counts, np.int32), activation in GATED
    x = normal(random, dtype, len(counts), 141, inputs)
    x[np.arange(141) >= counts[:, None]] = np.nan
    w = normal(random, dtype, len(counts), inputs, 272, scale=inputs**-0.5)
    return x, counts, normal(random, dtype, len(counts), 272), *quantized_pair(w, format, gated)


def check_masked(y, format, x, counts, bias, w, activation):
    used = np.arange(x.shape[1]) < counts[:, None]
    x = np.where(used[..., None], x, np.zeros_like(x))
    if format in FP8_FORMATS:
        x = reference.dequantize_rows(*reference.quantize_rows(x, ue8m0=format == "fp8_ue8m0"))
    expected = reference.masked_grouped_gemm(x, w, counts, bias=bias, activation=activation)
    assert y.shape == expected.shape
    assert_rows_close(y[used], expected[used])


@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_the_masked_layout_takes_every_format(device, random, format, activation):
    x, counts, bias, weight, w = masked_case(random, format, "bfloat16", activation)
    with takes(device, GEMM):
        y = call(ops.masked_grouped_gemm, x, weight, counts, bias=bias, activation=activation)
    check_masked(y, format, x, counts, bias, w, activation)


@each_dtype
@pytest.mark.parametrize("format", ["fp8", "int4_g64_zp"])
def test_masked_dtypes_and_an_odd_width(device, random, format, dtype):
    x, counts, bias, weight, w = masked_case(random, format, dtype, "gelu", inputs=131)
    y = call(ops.masked_grouped_gemm, x, weight, counts, bias=bias, activation="gelu")
    assert y.dtype == x.dtype
    check_masked(y, format, x, counts, bias, w, "gelu")


@each_fp8
def test_masked_x_may_be_a_pair(device, random, format):
    x, counts, bias, weight, w = masked_case(random, format, "float16", "swiglu")
    options = {"bias": bias, "activation": "swiglu", "out_dtype": "float16"}
    with takes(device, GEMM):
        y = call(ops.masked_grouped_gemm, as_pair(x, format), weight, counts, **options)
    check_masked(y, format, x, counts, bias, w, "swiglu")


@pytest.mark.gpu
def test_a_masked_graph_follows_new_counts(device, random):
    x, counts, _, weight, w = masked_case(random, "int4_g32", "bfloat16", None, counts=(141,) * 4)
    ops.masked_grouped_gemm(to_tensor(x), weight, to_tensor(counts))
    with Graph(lambda x, counts: ops.masked_grouped_gemm(x, weight, counts), x, counts) as graph:
        counts = np.array([3, 77, 0, 141], np.int32)
        check_masked(graph.replay(x, counts), "int4_g32", x, counts, None, w, None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trans_b": True}, "trans_b must be False for a QuantizedWeight"),
        ({"activation": "swiglu"}, "gated=True if, and only if, the activation is gated"),
        (
            {"x": np.zeros((3, 5, 144), np.float32)},
            r"x must have shape \[E, M, P\] = \[4, 5, 144\]",
        ),
        ({"x": np.zeros((4, 5, 144), np.uint8)}, "x must be float32"),
        ({"bias": np.zeros((4, 272), np.float16)}, "bias must be float32"),
        ({"out_dtype": "float16"}, "out_dtype must be None unless x is an FP8 pair"),
    ],
)
def test_bad_masked_calls(random, change, message):
    x, counts, _, weight, _ = masked_case(random, "int4", "float32", None)
    with pytest.raises(ValueError, match=message):
        call(ops.masked_grouped_gemm, **{"x": x, "w": weight, "counts": counts} | change)


@each_tracer
def test_both_are_traced(random, to_static):
    paddle.set_device("cpu")
    x, counts, _, weight, _ = masked_case(random, "fp8", "float32", None, counts=(141,) * 4)
    case, _ = quantized_cases(experts_case(random, "float32", 5, 32, 16, 3, 2), "fp8")
    w_in, w_out = case["w_in"], case["w_out"]

    def both(rows, counts, x, ids, weights):
        pair = ops.quantize_rows(x)
        y = ops.fused_experts(pair, ids, weights, w_in, w_out, out_dtype="float32")
        return ops.masked_grouped_gemm(rows, weight, counts), y

    arrays = x, counts, case["x"], case["expert_ids"], case["weights"]
    for actual, expected in zip(call(to_static(both), *arrays), call(both, *arrays), strict=True):
        assert_same_bits(actual, expected)


def test_neither_has_a_gradient(random):
    x, counts, _, weight, _ = masked_case(random, "int4", "float32", None)
    case, _ = quantized_cases(experts_case(random, "float32", 5, 32, 16, 3, 2), "fp8")
    x, weights = to_tensor(x), to_tensor(case["weights"])
    x.stop_gradient = weights.stop_gradient = False
    ids, matrices = to_tensor(case["expert_ids"]), (case["w_in"], case["w_out"])
    for y in (
        ops.masked_grouped_gemm(x, weight, to_tensor(counts)),
        ops.fused_experts(as_pair(case["x"]), ids, weights, *matrices),
    ):
        with pytest.raises((ValueError, OSError, RuntimeError), match="has no gradient"):
            y.backward(to_tensor(to_numpy(y)))
