"""The masked grouped GEMM on DeepGEMM's FP8 operands."""

import ml_dtypes
import numpy as np
import paddle
import pytest
from support import ACTIVATIONS, Graph, assert_rows_close, assert_same_bits, each_dtype, normal

from paddle_moe import ops, reference
from paddle_moe._dtypes import to_numpy, to_tensor

E4M3_NAN = 0x7F


def operands(random, counts, capacity, depth, columns):
    """x's values and scales, then w's. Blocks differ in size, and spare rows are NaN."""

    def uneven(*shape):
        return normal(random, "float32", *shape, scale=np.exp(random.uniform(-1, 1, shape[-1])))

    x, x_scales = reference.quantize_rows(uneven(len(counts), capacity, depth))
    spare = np.arange(capacity) >= np.array(counts)[:, None]
    x[spare], x_scales[spare] = E4M3_NAN, np.nan
    w, w_scales = reference.quantize_weight(uneven(len(counts), depth, columns), "fp8")
    w_scales *= random.uniform(0.3, 1, w_scales.shape) * depth**-0.5
    return [x, x_scales, w, w_scales]


def multiply(x, x_scales, w, w_scales, counts, **options):
    return ops.masked_grouped_gemm((x, x_scales), (w, w_scales), counts, True, **options)


def check(random, counts, capacity, depth, columns, dtype=None, activation=None, bias=False):
    arrays = x, x_scales, w, w_scales = operands(random, counts, capacity, depth, columns)
    counts = np.array(counts, np.int32)
    bias = normal(random, dtype or "bfloat16", len(counts), columns) if bias else None
    y = multiply(
        *map(to_tensor, [*arrays, counts]),
        bias=None if bias is None else to_tensor(bias),
        activation=activation,
        out_dtype=dtype,
    )
    expected = reference.masked_grouped_gemm(
        reference.dequantize_rows(x, x_scales),
        reference.dequantize_weight(w, w_scales, "fp8", (len(counts), depth, columns)),
        counts,
        bias=bias,
        activation=activation,
    )
    y, used = to_numpy(y), np.arange(capacity) < counts[:, None]
    assert (y.dtype.name, y.shape) == (dtype or "bfloat16", expected.shape)
    assert_rows_close(y[used], expected[used])


@each_dtype
@pytest.mark.parametrize(
    ("depth", "columns"), [(256, 384), (400, 136), (200, 72), (131, 133), (1, 1)]
)
def test_sizes_and_dtypes(device, random, dtype, depth, columns):
    check(random, [19, 0, 129, 1], 130, depth, columns, dtype, bias=True)


@pytest.mark.parametrize("counts", [[0, 0], [5, 16], [111, 128], [989, 3]])
def test_counts(device, random, counts):
    check(random, counts, max(counts), 272, 264)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("columns", [256, 192, 400])
def test_activations_also_where_a_block_holds_gate_and_up(device, random, activation, columns):
    check(random, [70, 5], 72, 144, columns, activation=activation, bias=True)


@pytest.mark.parametrize("operand", ["x", "w"])
def test_every_code_keeps_its_value(device, operand):
    # Each row has one code, at each place of a word in turn, so that a NaN spoils only its own row.
    codes, places = np.divmod(np.arange(1024), 4)
    rows = np.zeros((1, 1024, 128), np.uint8)
    rows[0, np.arange(1024), places] = codes
    ones = np.ones((1, 128, 128), ml_dtypes.float8_e4m3fn).view(np.uint8)
    x, w = (rows, ones) if operand == "x" else (ones, rows)
    x_scales, w_scales = (np.ones((1, n, 1), np.float32) for n in (x.shape[1], w.shape[1] // 128))
    counts = np.array([x.shape[1]], np.int32)
    y = to_numpy(multiply(*map(to_tensor, [x, x_scales, w, w_scales, counts])))[0]
    values = codes.astype(np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    expected = np.broadcast_to(values[:, None], (1024, 128))
    np.testing.assert_array_equal((y if operand == "x" else y.T).astype(np.float32), expected)


@pytest.mark.skipif(not hasattr(paddle, "float8_e4m3fn"), reason="Paddle 2.6 has no FP8 dtype")
def test_values_may_be_float8(random):
    arrays = [*operands(random, [4, 4], 4, 130, 9), np.array([4, 4])]
    tensors = list(map(to_tensor, arrays))
    expected = to_numpy(multiply(*tensors))
    for i in (0, 2):
        numbers = arrays[i].view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        tensors[i] = to_tensor(numbers).astype("float8_e4m3fn")
    assert_same_bits(to_numpy(multiply(*tensors)), expected)


@pytest.mark.gpu
def test_cuda_graph_follows_new_counts(device, random):
    def arrays(counts):
        return [*operands(random, counts, 40, 256, 136), np.array(counts, np.int32)]

    with Graph(multiply, *arrays([1, 40])) as graph:
        later = arrays([33, 0])
        expected = to_numpy(multiply(*map(to_tensor, later)))
        assert_same_bits(graph.replay(*later)[0, :33], expected[0, :33])


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda x: x.astype(np.float32), "x's values must be uint8 or float8_e4m3fn"),
        (0, lambda x: x[0], r"x's values must have shape \[E, M, P\]"),
        (1, lambda s: s[..., :1], r"x's scales must have shape .* \[2, 4, 2\]"),
        (2, lambda w: w[..., :129], r"w's values must have shape .* \[2, 9, 130\]"),
        (3, lambda s: s.astype(np.float16), "w's scales must be float32"),
        (3, lambda s: s.repeat(9, 1), r"w's scales must have shape .* \[2, 1, 2\]"),
        (4, lambda counts: counts[:1], "counts must have shape"),
    ],
)
def test_bad_operands(device, random, index, change, message):
    arrays = [*operands(random, [4, 4], 4, 130, 9), np.array([4, 4])]
    arrays[index] = change(arrays[index])
    with pytest.raises(ValueError, match=message):
        multiply(*map(to_tensor, arrays))


def test_bad_options(random):
    x, x_scales, w, w_scales = map(to_tensor, operands(random, [4], 4, 16, 9))
    counts, floats = to_tensor(np.array([4])), to_tensor(np.ones((1, 9), np.float32))
    with pytest.raises(ValueError, match="trans_b must be True"):
        ops.masked_grouped_gemm((x, x_scales), (w, w_scales), counts)
    with pytest.raises(TypeError, match=r"w must be a tuple \(values, scales\), got Tensor"):
        ops.masked_grouped_gemm((x, x_scales), w, counts, True)
    with pytest.raises(ValueError, match="out_dtype must be None unless"):
        ops.masked_grouped_gemm(floats, floats, counts, out_dtype="float16")
    with pytest.raises(ValueError, match="bias must be bfloat16 like the output"):
        multiply(x, x_scales, w, w_scales, counts, bias=floats)
    with pytest.raises(ValueError, match="even N"):
        multiply(x, x_scales, w, w_scales, counts, activation="swiglu")
